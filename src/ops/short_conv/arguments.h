#pragma once

#include <kiln/short_conv.h>

#include "ops/operation.h"
#include "ops/short_conv/descriptor.h"
#include "short_conv/params.h"

namespace kiln::short_conv {

// Checks the tensors against the descriptor and each other, and returns the batch's size.
Limits validate_arguments(const Descriptor& descriptor, const kiln_short_conv_args& args,
                          int device);

// Of arguments that have passed.
Params params_of(const kiln_short_conv_args& args);

}  // namespace kiln::short_conv
