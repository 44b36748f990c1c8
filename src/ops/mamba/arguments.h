#pragma once

#include <kiln/mamba.h>

#include "mamba/params.h"
#include "ops/mamba/descriptor.h"
#include "ops/operation.h"

namespace kiln::mamba {

// Checks the tensors against the descriptor and each other, and returns the batch's size.
Limits validate_arguments(const Descriptor& descriptor, const kiln_mamba_args& args, int device);

// Of arguments that have passed. The schedule's fields are left at 0.
Params params_of(const kiln_mamba_args& args);

}  // namespace kiln::mamba
