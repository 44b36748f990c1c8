#pragma once

#include "mla/params.h"
#include "render/kernel_spec.h"
#include "support/json.h"

namespace kiln::mla {

// The rope dim is always that of mla/params.h.
struct Descriptor {
  ElementType dtype = ElementType::kBf16;  // of the queries, the output and whatever is not FP8
  Format kv_format = Format::kElement;
  bool group_scales = false;  // each FP8 row has scales of its own, and a rope part of `dtype`
  int q_heads = 0;
  int page_size = 64;  // 0: sparse attention over flat slots
  bool causal = true;  // false for sparse attention, whose indices are its only mask
  int top_k = 0;       // slots listed for each query; 0: dense
  bool batch_invariant = false;

  int latent_dim = kValueDim;
  bool sinks = false;
  bool top_k_lens = false;
  int extra_top_k = 0;  // slots of a second cache listed for each query
  int extra_page_size = 0;

  // The ends, in the order in which they apply.
  bool q_norm = false;
  bool rotate_q = false;
  bool unrotate_out = false;
  Format out_format = Format::kElement;

  [[nodiscard]] bool rope_is_value() const { return latent_dim < kValueDim; }
  [[nodiscard]] bool exponent_scales() const { return group_scales && rope_is_value(); }
  [[nodiscard]] bool rotates() const { return rotate_q || unrotate_out; }
  [[nodiscard]] bool fp8_out() const { return out_format != Format::kElement; }
  [[nodiscard]] bool sparse() const { return top_k > 0; }
  [[nodiscard]] Format rope_format() const { return group_scales ? Format::kElement : kv_format; }
};

Descriptor parse_descriptor(const Json& json);
Json canonical_json(const Descriptor& descriptor);

}  // namespace kiln::mla
