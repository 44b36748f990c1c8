#pragma once

#include <kiln/residual.h>

#include "ops/mhc/descriptor.h"

namespace kiln::mhc {

// Checks the tensors against the descriptor and each other, and returns the batch's size.
Limits validate_arguments(const Descriptor& descriptor, const kiln_mhc_args& args, int device);

}  // namespace kiln::mhc
