// A softmax over the logits of kSlots neighbouring lanes.
#pragma once

#include "residual/arithmetic.cuh"

template <int kSlots>
struct Softmax {
  float share;
  float lse;

  KILN_DEVICE explicit Softmax(float logit) {
    float largest = logit;
#pragma unroll
    for (int distance = 1; distance < kSlots; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    }
    const float term = fast_exp2((logit - largest) * kLog2E);
    const float total = sum_lanes<1, kSlots>(term);
    share = term * fast_reciprocal(total);
    lse = largest + __logf(total);
  }
};
