#pragma once

#include <kiln/attention.h>

#include "ops/attention/descriptor.h"
#include "ops/operation.h"

namespace kiln::attention {

// Checks the tensors against the descriptor and each other, and returns the batch's size.
Limits validate_arguments(const Descriptor& descriptor, const kiln_attention_args& args,
                          int device);

}  // namespace kiln::attention
