// Makes a 4 x 4 matrix of logits doubly stochastic. One thread holds it all: shuffles would more
// than double the time of these forty dependent steps.
#pragma once

#include "common/numeric.cuh"

template <bool kRows>
KILN_DEVICE void divide_by_sums(float (&matrix)[4][4], float eps) {
#pragma unroll
  for (int line = 0; line < 4; ++line) {
    const auto entry = [&](int i) -> float& { return kRows ? matrix[line][i] : matrix[i][line]; };
    const float inverse = fast_reciprocal((entry(0) + entry(1)) + (entry(2) + entry(3)) + eps);
#pragma unroll
    for (int i = 0; i < 4; ++i) entry(i) *= inverse;
  }
}

KILN_DEVICE void sinkhorn(float (&matrix)[4][4], int rounds, float eps) {
#pragma unroll
  for (float (&row)[4] : matrix) {
    const float largest = fmaxf(fmaxf(row[0], row[1]), fmaxf(row[2], row[3]));
#pragma unroll
    for (float& entry : row) entry = fast_exp2((entry - largest) * kLog2E);
    const float inverse = fast_reciprocal((row[0] + row[1]) + (row[2] + row[3]));
#pragma unroll
    for (float& entry : row) entry = fmaf(entry, inverse, eps);
  }
  divide_by_sums<false>(matrix, eps);
#pragma unroll 1
  for (int round = 1; round < rounds; ++round) {
    divide_by_sums<true>(matrix, eps);
    divide_by_sums<false>(matrix, eps);
  }
}
