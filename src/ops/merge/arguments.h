#pragma once

#include <kiln/attention.h>

#include "ops/merge/descriptor.h"
#include "ops/operation.h"

namespace kiln::merge {

// Checks the tensors against the descriptor and each other, and returns the batch's size.
Limits validate_arguments(const Descriptor& descriptor, const kiln_merge_args& args, int device);

}  // namespace kiln::merge
