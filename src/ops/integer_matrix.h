#pragma once

#include "common/integer_matrix.h"
#include "descriptor/tensor.h"

namespace kiln {

// Empty for a null tensor.
inline IntegerMatrix integer_matrix_of(const DLTensor* tensor) {
  if (tensor == nullptr) return {};
  return {.data = address_of(*tensor),
          .row_stride = stride_of(*tensor, 0),
          .column_stride = tensor->ndim > 1 ? stride_of(*tensor, 1) : 0,
          .is_int64 = tensor->dtype.bits == 64};
}

}  // namespace kiln
