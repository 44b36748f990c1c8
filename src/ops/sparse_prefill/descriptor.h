#pragma once

#include "ops/attention/descriptor.h"

namespace kiln::sparse_prefill {

struct Descriptor {
  attention::Descriptor attention;  // that has the same arguments and the same result
  int top_k = 0;                    // the most blocks that a token lists
};

Descriptor parse_descriptor(const Json& json);
Json canonical_json(const Descriptor& descriptor);

}  // namespace kiln::sparse_prefill
