#pragma once

#include <cstdint>
#include <vector>

#include "descriptor/tensor.h"

namespace kiln::test {

// A copy of a DLTensor with a range of its first axis.
class RowRange {
 public:
  RowRange(const DLTensor& whole, std::int64_t first, std::int64_t count)
      : tensor_(whole), shape_(whole.shape, whole.shape + whole.ndim) {
    tensor_.byte_offset += first * stride_of(whole, 0) * whole.dtype.bits / 8;
    shape_[0] = count;
    tensor_.shape = shape_.data();
  }
  RowRange(const RowRange&) = delete;
  RowRange& operator=(const RowRange&) = delete;

  [[nodiscard]] const DLTensor* get() const { return &tensor_; }

 private:
  DLTensor tensor_;
  std::vector<std::int64_t> shape_;
};

}  // namespace kiln::test
