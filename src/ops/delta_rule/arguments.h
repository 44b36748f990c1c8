#pragma once

#include <kiln/delta_rule.h>

#include "ops/delta_rule/descriptor.h"
#include "ops/state_batch.h"

namespace kiln::delta_rule {

inline StateBatchTensors batch_tensors(const kiln_delta_rule_args& args) {
  return {args.q, args.state, args.q_starts, args.state_slots, args.has_state};
}

// Checks the tensors against the descriptor and each other, and returns the batch's size.
Limits validate_arguments(const Descriptor& descriptor, const kiln_delta_rule_args& args,
                          int device);

}  // namespace kiln::delta_rule
