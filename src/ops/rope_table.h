// The `positions` and `cos_sin` arguments of the families that rotate.
#pragma once

#include "common/rope_table.h"
#include "descriptor/tensor_check.h"

namespace kiln {

// `dtype` is the descriptor's.
void check_rope_table(const DLTensor* positions, const DLTensor* cos_sin, int device, Axis tokens,
                      int rope_dim, ElementType dtype);

// Of checked tensors, which may be null.
TokenIndices token_indices(const DLTensor* tensor);
RopeTable rope_table(const DLTensor* tensor);

}  // namespace kiln
