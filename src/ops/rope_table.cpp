#include "ops/rope_table.h"

#include "descriptor/tensor.h"
#include "support/error.h"

namespace kiln {

void check_rope_table(const DLTensor* positions, const DLTensor* cos_sin, int device, Axis tokens,
                      int rope_dim, ElementType dtype) {
  check_tensor(positions, device, {"positions", {kInt32, kInt64}, {tokens}});
  check_tensor(cos_sin, device,
               {"cos_sin",
                {kFloat32, dtype_of(dtype)},
                {{"max_positions"}, {"rope_dim", rope_dim}},
                Layout::kVectorRows});
  if (cos_sin->shape[0] == 0) {
    fail(KILN_INVALID_ARGUMENT, "cos_sin has no rows; pass one for each position");
  }
}

TokenIndices token_indices(const DLTensor* tensor) {
  if (tensor == nullptr) return {};
  return {address_of(*tensor), stride_of(*tensor, 0), tensor->dtype.bits == 64};
}

RopeTable rope_table(const DLTensor* tensor) {
  if (tensor == nullptr) return {};
  return {address_of(*tensor), stride_of(*tensor, 0), static_cast<int>(tensor->shape[0] - 1),
          tensor->dtype.bits == 32};
}

}  // namespace kiln
