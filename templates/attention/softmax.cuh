// What every attention kernel shares of the running softmax, which works in base 2.
#pragma once

#include "common/numeric.cuh"

// The maximum of a row that has seen no key. It is finite, so that a masked score of -infinity
// minus it is not NaN.
constexpr float kNoMaximum = kLowestFloat;

// A row that follows its scores keeps its maximum until one passes it by this much, so that most
// steps rescale nothing. Weights then reach 256, which fp16 holds.
constexpr float kMaximumSlack = 8.0f;

KILN_DEVICE float normalizer(float denominator) {
  return denominator > 0.0f ? fast_reciprocal(denominator) : 0.0f;
}

// -infinity for a denominator of 0.
KILN_DEVICE float log_sum_exp(float maximum, float denominator) {
  return __fadd_rn(maximum, __log2f(denominator)) * kLn2;
}
