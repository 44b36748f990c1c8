#pragma once

#include "render/kernel_spec.h"
#include "support/json.h"

namespace kiln::mamba {

// Mamba-1 has heads of one channel, in one group.
struct Descriptor {
  ElementType dtype = ElementType::kBf16;
  int version = 0;
  int heads = 0;
  int head_dim = 1;
  int groups = 1;
  int state_dim = 0;
  bool float_state = true;
  bool gate = false;
  int norm_groups = 0;

  [[nodiscard]] int channels() const { return heads * head_dim; }
  [[nodiscard]] int slot_values() const { return channels() * state_dim; }
  [[nodiscard]] int state_value_bytes() const { return float_state ? 4 : 2; }
};

Descriptor parse_descriptor(const Json& json);
Json canonical_json(const Descriptor& descriptor);

}  // namespace kiln::mamba
