#pragma once

#include <kiln/row_gather.h>

#include "ops/operation.h"
#include "ops/row_gather/descriptor.h"
#include "row_gather/params.h"

namespace kiln::row_gather {

// Checks the tensors against the descriptor and each other, and returns the batch's size.
Limits validate_arguments(const Descriptor& descriptor, const kiln_row_gather_args& args,
                          int device);

// Throws KILN_INVALID_ARGUMENT if the current context cannot reach a tensor in host memory.
Params params_of(const Descriptor& descriptor, const kiln_row_gather_args& args);

}  // namespace kiln::row_gather
