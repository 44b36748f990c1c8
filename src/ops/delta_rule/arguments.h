#pragma once

#include <kiln/delta_rule.h>

#include "ops/delta_rule/descriptor.h"
#include "ops/operation.h"

namespace kiln::delta_rule {

// Checks the tensors against the descriptor and each other, and returns the batch's size.
Limits validate_arguments(const Descriptor& descriptor, const kiln_delta_rule_args& args,
                          int device);

}  // namespace kiln::delta_rule
