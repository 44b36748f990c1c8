// How the residual kernels' arguments name a tensor, shared by host and device.
#pragma once

namespace kiln::residual {

// [tokens, ...] or [tokens, rows, ...], with strides in elements. An absent tensor has no data.
template <typename T>
struct Rows {
  T* data;
  long long token_stride;
  long long row_stride;

  [[nodiscard]] constexpr T* at(long long token, int row = 0) const {
    return data + token * token_stride + row * row_stride;
  }
};

using ElementRows = Rows<unsigned short>;

}  // namespace kiln::residual
