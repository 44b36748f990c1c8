// An item is one request's value head, or some of its columns. Items are numbered in queue order.
#pragma once

#include "delta_rule/chunk_stage.cuh"

constexpr int kRequestItems = kValueHeads * kValueSplits;

// Of the two chunk kernels, one gets all of a batch's prompts.
KILN_DEVICE int item_count(const Params& params) {
  constexpr bool kIsWide = kValueSplits * kTeamBlocks > 1;
  return params.queue->goes_wide == kIsWide ? params.queue->requests * kRequestItems : 0;
}

// For the whole block, which then has the item's biases and weights in shared memory.
KILN_DEVICE Share begin_item(const Params& params, int item) {
  const Share share{Request(params.batch, params.queued_requests[item / kRequestItems]),
                    item % kRequestItems / kValueSplits, item % kValueSplits * kColumns};
  static_assert(kThreads >= kHeadDim);
  const int c = threadIdx.x;
  if (c < (kHeadDecay ? 1 : kHeadDim)) {
    shared_at<float>(kGateBiases + 4 * c) = Gate(params, params.a_log[share.value_head]).slope *
                                            at(params.gate_bias, share.value_head)[c];
  }
#pragma unroll
  for (int first = 0; first < kChannels; first += kThreads) {
#pragma unroll
    for (int tap = 0; tap < kConvTaps; ++tap) {
      if (first + c >= kChannels) break;
      shared_at<float>(kConvWeights + 4 * (tap * kChannels + first + c)) =
          to_float(Channel(params, share, first + c).weight(params, tap));
    }
  }
  __syncthreads();
  return share;
}
