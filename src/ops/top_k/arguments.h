#pragma once

#include <kiln/sparse.h>

#include "ops/operation.h"
#include "ops/top_k/descriptor.h"

namespace kiln::top_k {

// Checks the tensors against the descriptor and each other, and returns the batch's size.
Limits validate_arguments(const Descriptor& descriptor, const kiln_top_k_args& args, int device);

}  // namespace kiln::top_k
