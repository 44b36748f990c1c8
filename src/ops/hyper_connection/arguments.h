#pragma once

#include <kiln/residual.h>

#include "ops/hyper_connection/descriptor.h"

namespace kiln::hyper_connection {

// Checks the tensors against the descriptor and each other, and returns the batch's size.
Limits validate_arguments(const Descriptor& descriptor, const kiln_hyper_connection_args& args,
                          int device);

}  // namespace kiln::hyper_connection
