// The queries' RMS norm. It has no weights, so it is a factor on each row's scores.
#pragma once

#include "common/mma.cuh"
#include "common/threads.cuh"
#include "mla/rows.cuh"

// Of 16 rows, from an mma's A operands: the diagonal of their product with themselves. That takes
// an eighth of the instructions that float arithmetic would.
struct SquareSums {
  float products[2][4] = {};  // with rows 0 to 7, and with rows 8 to 15

  KILN_DEVICE void add(const u32* pairs) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 rows[2] = {pairs[half], pairs[half + 2]};
      mma(products[half], pairs, rows);
    }
  }

  // Of row lane / 4 + 8 x `half`.
  KILN_DEVICE float of_row(int half, int lane) const {
    const int row = lane / 4;
    const float* own = products[half] + 2 * half;
    return __shfl_sync(kAllLanes, row % 2 == 0 ? own[0] : own[1], 4 * row + row / 2);
  }
};

// Positive even for a padding token's NaN or infinity, so that its masked scores stay -infinity.
KILN_DEVICE float normed_scale(const Params& params, float scale, float square_sum) {
  const float mean_square = square_sum * (1.0f / (kLatentDim + kRopeDim));
  return fmaxf(scale * rsqrtf(mean_square + params.q_norm_eps), 0x1p-126f);
}
