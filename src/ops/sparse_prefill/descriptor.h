#pragma once

#include "ops/attention/descriptor.h"

namespace kiln::sparse_prefill {

struct Descriptor {
  attention::Descriptor attention;  // that has the same arguments and the same result
  int top_k = 0;                    // the most blocks that a token lists

  // Otherwise one kernel sweeps through each token's list, which needs no workspace.
  [[nodiscard]] bool two_phases() const;
};

Descriptor parse_descriptor(const Json& json);
Json canonical_json(const Descriptor& descriptor);

}  // namespace kiln::sparse_prefill
