#pragma once

#include "render/kernel_spec.h"
#include "support/json.h"

namespace kiln::short_conv {

struct Descriptor {
  ElementType dtype = ElementType::kBf16;
  int channels = 0;
  int taps = 0;
  bool silu = false;
};

Descriptor parse_descriptor(const Json& json);
Json canonical_json(const Descriptor& descriptor);

}  // namespace kiln::short_conv
