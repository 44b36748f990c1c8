// What the references of the residual operations share. Each is a list of stages, in doubles, that
// leave their results in compact arrays of floats.
#pragma once

#include "reference/element.cuh"

namespace kiln::reference {

// [tokens, rows, width] of elements or floats. An absent tensor has no data.
template <typename T>
struct InputRows {
  const T* data = nullptr;
  Index token_stride = 0;
  Index row_stride = 0;

  template <bool kBf16>
  [[nodiscard]] KILN_PORTABLE double at(Index token, Index row, Index column) const {
    const T value = data[token * token_stride + row * row_stride + column];
    if constexpr (sizeof(T) == sizeof(Bits)) {
      return widen<kBf16>(value);
    } else {
      return value;
    }
  }
};

// What a tensor of elements holds once `value` is stored in it.
template <bool kBf16>
KILN_PORTABLE float as_stored(double value) {
  int exponent = 0;
  frexp(value, &exponent);
  const int least = kBf16 ? -125 : -13;
  const double step = ldexp(1.0, (exponent < least ? least : exponent) - (kBf16 ? 8 : 11));
  return static_cast<float>(rint(value / step) * step);
}

KILN_PORTABLE double logistic(double x) { return 1 / (1 + exp(-x)); }

KILN_PORTABLE double rms_of(const float* row, Index width, double eps) {
  double squares = 0;
  for (Index i = 0; i < width; ++i) squares += static_cast<double>(row[i]) * row[i];
  return sqrt(squares / static_cast<double>(width) + eps);
}

template <bool kBf16>
KILN_PORTABLE void normalize(float* row, Index width, const InputRows<Bits>& weight, double eps) {
  const double rms = rms_of(row, width, eps);
  for (Index i = 0; i < width; ++i) {
    row[i] = static_cast<float>(row[i] / rms * weight.at<kBf16>(0, 0, i));
  }
}

}  // namespace kiln::reference
