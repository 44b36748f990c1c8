#pragma once

#include <kiln/attention.h>

#include "ops/append/descriptor.h"
#include "ops/operation.h"

namespace kiln::append {

// Checks the tensors against the descriptor and each other, and returns the batch's size.
Limits validate_arguments(const Descriptor& descriptor, const kiln_append_args& args, int device);

}  // namespace kiln::append
