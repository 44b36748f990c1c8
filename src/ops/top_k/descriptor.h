#pragma once

#include "support/json.h"

namespace kiln::top_k {

struct Descriptor {
  int top_k = 0;
  int heads = 0;      // rows of each token
  int page_size = 0;  // 0: columns are listed as they are
};

Descriptor parse_descriptor(const Json& json);
Json canonical_json(const Descriptor& descriptor);

}  // namespace kiln::top_k
