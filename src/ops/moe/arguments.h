#pragma once

#include <kiln/moe.h>

#include "ops/moe/descriptor.h"
#include "ops/operation.h"

namespace kiln::moe {

// Checks the tensors against the descriptor and each other, and returns the batch's size.
Limits validate_arguments(const Descriptor& descriptor, const kiln_moe_args& args, int device);

}  // namespace kiln::moe
