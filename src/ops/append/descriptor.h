#pragma once

#include <cstdint>

#include "render/kernel_spec.h"
#include "support/json.h"

namespace kiln::append {

constexpr int kScaleGroup = 128;  // values that share a scale under Scales::kGroup
// With this value_dim the groups are shorter, and a row's scales are E8M0 with a byte to spare.
constexpr int kExponentValueDim = 448;
constexpr int kExponentGroup = 64;
constexpr int kExponentBytes = 8;

enum class Scales : std::uint8_t {
  kTensor,  // given; also the value for a cache that is not FP8
  kToken,   // computed for each token and head
  kGroup,   // computed for each group of values, while the keys stay 16-bit
};

struct Descriptor {
  ElementType dtype = ElementType::kBf16;
  Format kv_format = Format::kElement;
  Scales scales = Scales::kTensor;
  int kv_heads = 0;
  int head_dim = 0;
  int value_dim = 0;
  int page_size = 0;  // 0: flat slots
  int rope_dim = 0;   // 0: no rotation
  bool rope_interleaved = false;

  [[nodiscard]] Format key_format() const {
    return scales == Scales::kGroup ? Format::kElement : kv_format;
  }

  [[nodiscard]] bool exponent_scales() const {
    return scales == Scales::kGroup && value_dim == kExponentValueDim;
  }

  // A token's values, cut into the rows that each take one scale.
  [[nodiscard]] int value_width() const {
    if (exponent_scales()) return kExponentGroup;
    return scales == Scales::kGroup ? kScaleGroup : value_dim;
  }
  [[nodiscard]] int value_rows() const { return kv_heads * value_dim / value_width(); }
};

Descriptor parse_descriptor(const Json& json);
Json canonical_json(const Descriptor& descriptor);

}  // namespace kiln::append
