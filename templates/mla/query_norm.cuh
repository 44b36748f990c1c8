// The queries' RMS norm. It has no weights, so it is a factor on each row's scores.
#pragma once

#include "common/threads.cuh"
#include "mla/rows.cuh"

// Of the two rows that a lane has a part of in an mma's A operands.
struct SquareSums {
  float sums[4] = {};  // one for each register, which keeps the chains short

  KILN_DEVICE void add(const u32* pairs) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 values = unpack(pairs[i]);
      sums[i] = __fmaf_rn(values.y, values.y, __fmaf_rn(values.x, values.x, sums[i]));
    }
  }

  KILN_DEVICE float of_row(int half) const {
    float sum = sums[half] + sums[half + 2];
    sum += __shfl_xor_sync(kAllLanes, sum, 1);
    return sum + __shfl_xor_sync(kAllLanes, sum, 2);
  }
};

// Positive even for a padding token's NaN or infinity, so that its masked scores stay -infinity.
KILN_DEVICE float normed_scale(const Params& params, float scale, float square_sum) {
  const float mean_square = square_sum * (1.0f / (kLatentDim + kRopeDim));
  return fmaxf(scale * rsqrtf(mean_square + params.q_norm_eps), 0x1p-126f);
}
