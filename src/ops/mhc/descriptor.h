#pragma once

#include <string>

#include "ops/residual/common.h"

namespace kiln::mhc {

struct Descriptor : residual::RowFormat {
  bool single_pass = false;
  int sinkhorn_rounds = 0;
  double eps = 0;
  std::string fp8_scales;  // "none", "exact" or "power_of_two"

  [[nodiscard]] bool casts_to_fp8() const { return fp8_scales != "none"; }
};

Descriptor parse_descriptor(const Json& json);
Json canonical_json(const Descriptor& descriptor);

}  // namespace kiln::mhc
