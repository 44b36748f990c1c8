// Reading and writing an IntegerMatrix.
#pragma once

#include "common/integer_matrix.h"
#include "common/numeric.cuh"

using kiln::IntegerMatrix;

KILN_DEVICE i64 load_integer(const IntegerMatrix& matrix, int row, int column = 0) {
  const i64 offset = row * matrix.row_stride + column * matrix.column_stride;
  if (matrix.is_int64) return static_cast<const i64*>(matrix.data)[offset];
  return static_cast<const int*>(matrix.data)[offset];
}

KILN_DEVICE void store_int32(const IntegerMatrix& matrix, int row, int column, int value) {
  static_cast<int*>(matrix.data)[row * matrix.row_stride + column * matrix.column_stride] = value;
}
