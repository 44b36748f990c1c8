// The cast of the output to E4M3, with a power-of-two scale for each kOutGroupDim values.
#pragma once

#include "append/quantize.cuh"
#include "mla/rows.cuh"

// Of 2^-64. Any lower, and the factor for a group of zeros might overflow.
constexpr u32 kLeastOutExponent = 63;

// The biased exponent of the least scale that brings `largest_sum` x `scale` within 448, which is
// 1.75 x 2^8: a greater fraction carries into the exponent.
KILN_DEVICE u32 out_exponent(float largest_sum, float scale) {
  const u32 bits = __float_as_uint(__fmul_rn(largest_sum, scale)) & 0x7fffffff;
  return max((bits + 0x1fffff) >> 23, kLeastOutExponent + 8) - 8;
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
