#pragma once

#include "ops/residual/common.h"

namespace kiln::hyper_connection {

struct Descriptor : residual::RowFormat {
  int rank = 0;
  bool zero_centered_norm = true;  // the norm multiplies by 1 + its weight
};

Descriptor parse_descriptor(const Json& json);
Json canonical_json(const Descriptor& descriptor);

}  // namespace kiln::hyper_connection
