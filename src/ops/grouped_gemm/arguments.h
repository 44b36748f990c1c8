#pragma once

#include <kiln/moe.h>

#include "ops/grouped_gemm/descriptor.h"
#include "ops/operation.h"

namespace kiln::grouped_gemm {

// Checks the tensors against the descriptor and each other, and returns the batch's size: every
// row of x, used or not. With "masked", stride_of(tensor, 1) leads from each row to the next, from
// one expert to the next too.
Limits validate_arguments(const Descriptor& descriptor, const kiln_grouped_gemm_args& args,
                          int device);

}  // namespace kiln::grouped_gemm
