// Scalar types and arithmetic. Elements are bf16 or fp16 bit patterns, as kIsBf16 says.
#pragma once

#define KILN_DEVICE __device__ __forceinline__

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
using Element = unsigned short;

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;
constexpr float kLowestFloat = -3.4028234e38f;

KILN_DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

template <typename T>
__device__ constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

KILN_DEVICE int clamp(int value, int low, int high) { return min(max(value, low), high); }

// One instruction, where exp2f takes four.
KILN_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

KILN_DEVICE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Its relative error is 2^-11.
KILN_DEVICE float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

KILN_DEVICE float bf16_to_float(unsigned short bits) { return __uint_as_float(u32{bits} << 16); }

KILN_DEVICE float fp16_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Two elements in a register; `low` lands at the lower address.
template <bool kBf16 = kIsBf16>
KILN_DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

KILN_DEVICE float2 unpack(u32 pair) {
  if constexpr (kIsBf16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  } else {
    return {fp16_to_float(pair & 0xffff), fp16_to_float(pair >> 16)};
  }
}
