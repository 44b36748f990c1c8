// The cast of the output to E4M3, with a power-of-two scale for each kOutGroupDim values.
#pragma once

#include "append/quantize.cuh"
#include "mla/rows.cuh"

KILN_DEVICE u32 out_exponent(float largest_sum, float scale) {
  return e4m3_scale_exponent(__fmul_rn(largest_sum, scale));
}

// From a group's sums to its FP8 values.
KILN_DEVICE float out_factor(u32 exponent, float scale) {
  return __fmul_rn(scale, __uint_as_float((254 - exponent) << 23));
}

KILN_DEVICE float largest_magnitude(float4 sums) {
  return fmaxf(fmaxf(fabsf(sums.x), fabsf(sums.y)), fmaxf(fabsf(sums.z), fabsf(sums.w)));
}

KILN_DEVICE u32 cast_four(float4 sums, float factor) {
  const float4 v = {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
  if constexpr (__CUDA_ARCH__ >= 890) return pack_e4m3(v.x, v.y, v.z, v.w);
  return quantize_pair<kE4m3, true>(v.x, v.y) | quantize_pair<kE4m3, true>(v.z, v.w) << 16;
}
