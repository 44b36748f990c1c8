// The norm of a single pass's `out`, slice by slice. Blocks tell each other their sums of squares
// through global memory, where a sum is negative until it is written. Lane 4g + q has a step's
// token g. Both kernels use these, so the bits do not depend on which of them does the work.
#pragma once

#include "mhc/params.h"
#include "residual/arithmetic.cuh"

using namespace kiln::mhc;

KILN_DEVICE float* out_squares_of(const Params& params, int step, int slice, int slot) {
  return params.out_squares + (i64{step} * kSlices + slice) * kStepTokens + slot;
}

KILN_DEVICE void publish_squares(float* target, float squares) {
  asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" ::"l"(target), "f"(squares) : "memory");
}

// For a whole warp. Returns whether every slice's sums were there.
KILN_DEVICE bool read_inverse_rms(float& factor, const Params& params, int step) {
  float terms[ceil_div(kSlices, 4)];
#pragma unroll
  for (int i = 0; i < ceil_div(kSlices, 4); ++i) {
    const int slice = min(4 * i + lane_index() % 4, kSlices - 1);
    asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];"
                 : "=f"(terms[i])
                 : "l"(out_squares_of(params, step, slice, lane_index() / 4))
                 : "memory");
  }
  float squares = 0;
  bool missing = false;
#pragma unroll
  for (int i = 0; i < ceil_div(kSlices, 4); ++i) {
    missing |= terms[i] < 0;
    squares += 4 * i + lane_index() % 4 < kSlices ? terms[i] : 0;
  }
  factor = inverse_rms<kHidden>(sum_lanes<1, 4>(squares), params.norm_eps);
  return !__any_sync(kAllLanes, missing);
}

KILN_DEVICE uint4 normalized(uint4 mixed, float factor, uint4 norm_weight) {
  return pack_chunk(product(unpack_chunk(mixed), scaled(factor, unpack_chunk(norm_weight))));
}
