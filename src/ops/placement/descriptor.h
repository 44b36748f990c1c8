#pragma once

#include "support/json.h"

namespace kiln::placement {

struct Descriptor {
  int experts = 0;
  int ranks = 0;
  int top_k = 0;

  [[nodiscard]] int home_experts() const { return experts / ranks; }
};

Descriptor parse_descriptor(const Json& json);
Json canonical_json(const Descriptor& descriptor);

}  // namespace kiln::placement
