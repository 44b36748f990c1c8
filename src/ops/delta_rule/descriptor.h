#pragma once

#include <cstdint>

#include "delta_rule/params.h"
#include "render/kernel_spec.h"
#include "support/json.h"

namespace kiln::delta_rule {

struct Descriptor {
  ElementType dtype = ElementType::kBf16;
  int heads = 0;
  int value_heads = 0;
  int head_dim = 0;
  int value_dim = 0;
  bool head_decay = false;  // one decay for each head, not for each key channel
  double gate_bound = 0;    // 0: the softplus gate, which has none
  bool float_state = true;
  int conv_taps = 0;
  OutNorm out_norm = kNoNorm;
  double norm_eps = 0;
  int draft_tokens = 0;

  // Then exp(-G) over a chunk stays within a float's range, and exp(G) above its subnormals.
  [[nodiscard]] bool has_shallow_gate() const {
    return gate_bound > 0 && gate_bound * kChunkTokens <= 80;
  }

  // Then a step's rows of the state have nothing in common that it writes.
  [[nodiscard]] bool is_bare() const {
    return conv_taps == 0 && out_norm == kNoNorm && draft_tokens == 0;
  }

  [[nodiscard]] std::int64_t conv_channels() const {
    return std::int64_t{2} * heads * head_dim + std::int64_t{value_heads} * value_dim;
  }
  [[nodiscard]] int conv_state_length() const { return conv_taps - 1 + draft_tokens; }

  // Of one token of one value head: q, k and v, or a draft's decays, key and update.
  [[nodiscard]] int head_channels() const { return 2 * head_dim + value_dim; }
};

Descriptor parse_descriptor(const Json& json);
Json canonical_json(const Descriptor& descriptor);

}  // namespace kiln::delta_rule
