// Undoes the FP8 cast of an MLA output, so that it is held to the tolerance of a 16-bit one.
//
// An FP8 value stands for all that rounds to it, and becomes whichever of those is nearest to the
// expected value. A group whose scale is not the least that holds it becomes NaN.
#pragma once

#include "reference/mla.cuh"

namespace kiln::reference {

constexpr Index kMlaOutGroupDim = 32;
constexpr Index kMlaOutGroups = kMlaValueDim / kMlaOutGroupDim;
constexpr int kMlaLeastOutExponent = -64;

struct UncastParams {
  Index threads = 0;  // one per token, head and group
  // These layouts count pairs of bytes.
  const Bits* values = nullptr;
  Strided value_layout;
  const Bits* scales = nullptr;
  Strided scale_layout;
  const float* expected = nullptr;  // compact
  Bits* out = nullptr;              // compact
};

template <bool kBf16>
KILN_PORTABLE void uncast(const UncastParams& p, Index thread) {
  const Index group = thread % kMlaOutGroups;
  const Index head = thread / kMlaOutGroups % p.value_layout.groups;
  const Index token = thread / kMlaOutGroups / p.value_layout.groups;
  const Byte* codes = reinterpret_cast<const Byte*>(p.values + p.value_layout.offset(token, head)) +
                      group * kMlaOutGroupDim;
  const int exponent =
      reinterpret_cast<const Byte*>(p.scales + p.scale_layout.offset(token, head))[group] - 127;

  float largest = 0;
  for (Index i = 0; i < kMlaOutGroupDim; ++i) {
    largest = fmaxf(largest, fabsf(widen_fp8(kE4m3Format, codes[i])));
  }
  const bool least_scale =
      exponent == kMlaLeastOutExponent ||
      (exponent > kMlaLeastOutExponent && 2 * largest >= largest_fp8(kE4m3Format));

  for (Index i = 0; i < kMlaOutGroupDim; ++i) {
    const int code = codes[i] & 0x7f;
    const auto halfway_to = [&](int other) {
      const float sum = widen_fp8(kE4m3Format, static_cast<Byte>(code)) +
                        widen_fp8(kE4m3Format, static_cast<Byte>(other));
      return ldexpf(sum, exponent - 1);
    };
    const float high = halfway_to(code < 0x7e ? code + 1 : code);
    const float low = code > 0 ? halfway_to(code - 1) : -high;
    const float sign = codes[i] == code ? 1 : -1;
    const Index element = thread * kMlaOutGroupDim + i;
    const float nearest = sign * fminf(fmaxf(sign * p.expected[element], low), high);
    p.out[element] =
        least_scale && code != 0x7f ? narrow<kBf16>(round_to_element<kBf16>(nearest)) : 0x7fff;
  }
}

}  // namespace kiln::reference
