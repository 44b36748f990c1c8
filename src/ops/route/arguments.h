#pragma once

#include <kiln/moe.h>

#include "descriptor/tensor_check.h"
#include "ops/moe/descriptor.h"
#include "ops/operation.h"

namespace kiln::route {

// Checks the tensors against the descriptor and each other, and returns the batch's size.
Limits validate_arguments(const moe::Routing& routing, const kiln_route_args& args, int device);

// The logits and their optional bias.
void check_router(const moe::Routing& routing, const DLTensor* logits, const DLTensor* bias,
                  int device, Axis tokens);

}  // namespace kiln::route
