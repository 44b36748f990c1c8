#pragma once

#include <kiln/gemm.h>

#include "ops/dense_gemm/descriptor.h"
#include "ops/operation.h"

namespace kiln::dense_gemm {

// Checks the tensors against the descriptor and each other, and returns the batch's size.
Limits validate_arguments(const Descriptor& descriptor, const kiln_gemm_args& args, int device);

}  // namespace kiln::dense_gemm
