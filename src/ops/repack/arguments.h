#pragma once

#include <kiln/moe.h>

#include "ops/operation.h"
#include "ops/repack/descriptor.h"

namespace kiln::repack {

// The count of experts stands as the batch's tokens.
Limits validate_arguments(const Descriptor& descriptor, const kiln_repack_args& args, int device);

}  // namespace kiln::repack
