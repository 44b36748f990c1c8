// Floats to FP8: to nearest even, saturating at the largest finite value. NaN stays NaN.
#pragma once

#include "common/fp8.cuh"

template <int kFormat>
constexpr float kLargestFp8 = kFormat == kE4m3 ? 448.0f : 57344.0f;

// The biased exponent of the least power of two that brings `magnitude` within E4M3's 448. That is
// 1.75 x 2^8, so a greater fraction carries. It stops at 2^-64, whose reciprocal leaves room for
// other factors.
KILN_DEVICE u32 e4m3_scale_exponent(float magnitude) {
  constexpr u32 kLeast = 127 - 64;
  return max(((__float_as_uint(magnitude) & 0x7fffffff) + 0x1fffff) >> 23, kLeast + 8) - 8;
}

// Many quotients by one divisor, without the branch that `/` takes for each. The reciprocal alone
// would push values off FP8's ties; one step on the remainder puts them back.
struct Divider {
  float divisor;
  float reciprocal;

  KILN_DEVICE explicit Divider(float value) : divisor(value), reciprocal(1 / value) {}

  KILN_DEVICE float operator()(float value) const {
    const float rough = value * reciprocal;
    const float refined = fmaf(fmaf(-rough, divisor, value), reciprocal, rough);
    return -fabsf(rough) == minus_infinity() ? rough : refined;
  }
};

// Adding a float whose last place is the format's step makes the adder round, and leaves the count
// of steps in the low bits. That count includes the leading one, so a carry raises the exponent.
template <int kFormat>
KILN_DEVICE u32 quantize_in_software(float value) {
  constexpr int kMantissaBits = kFormat == kE4m3 ? 3 : 2;
  constexpr u32 kLeastExponent = 128 - (kFormat == kE4m3 ? 7 : 15);  // in a float's bias
  const float magnitude = fminf(fabsf(value), kLargestFp8<kFormat>);
  const u32 exponent = max(__float_as_uint(magnitude) >> 23, kLeastExponent);
  const float rounder = __uint_as_float((exponent + 23 - kMantissaBits) << 23);
  const u32 steps = __float_as_uint(magnitude + rounder) & 0xff;
  const u32 sign = __float_as_uint(value) >> 24 & 0x80;
  return value != value ? 0x7f : sign | (((exponent - kLeastExponent) << kMantissaBits) + steps);
}

// Two bytes; `low` lands at the lower address. The instruction needs sm_89.
template <int kFormat, bool kInSoftware>
KILN_DEVICE u32 quantize_pair(float low, float high) {
  if constexpr (kInSoftware) {
    return quantize_in_software<kFormat>(low) | quantize_in_software<kFormat>(high) << 8;
  } else {
    unsigned short pair;
    if constexpr (kFormat == kE4m3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    }
    return pair;
  }
}
