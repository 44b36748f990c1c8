// An item is one request's value head, or some of its columns. Items are numbered in queue order.
#pragma once

#include "delta_rule/chunk_stage.cuh"

constexpr int kRequestItems = kValueHeads * kValueSplits;

// Of the two chunk kernels, one gets all of a batch's prompts.
KILN_DEVICE int item_count(const Params& params) {
  constexpr bool kIsWide = kValueSplits * kTeamBlocks > 1;
  return params.queue->goes_wide == kIsWide ? params.queue->requests * kRequestItems : 0;
}

KILN_DEVICE void begin_item(const Params& params, int item) {
  const Share share{Request(params.batch, params.queued_requests[item / kRequestItems]),
                    item % kRequestItems / kValueSplits, item % kValueSplits * kColumns};
  static_assert(kThreads >= kHeadDim);
  const int c = fresh_thread_index();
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
  if (c == 0) shared_at<Share>(kShare) = share;
}

// For every thread of the block. Each role has a loop of its own, and reads the item from shared
// memory, since neither has registers to spare. One thread calls `next_item` after its role.
template <typename NextItem, typename Role>
KILN_DEVICE void serve_items(const Params& params, int first_item, bool writes_state,
                             NextItem next_item, Role role) {
  u32 parities = 0;
  for (int item = first_item; item < item_count(params); item = shared_at<int>(kNextItem)) {
    begin_item(params, item);
    if (fresh_thread_index() == 0) shared_at<int>(kItem) = item;
    __syncthreads();
    role(shared_at<Share>(kShare), parities);
    if (fresh_thread_index() == 0) shared_at<int>(kNextItem) = next_item(shared_at<int>(kItem));
    __syncthreads();
    if (kConvTaps > 0 && writes_state) {
      advance_conv_state<kColumns>(params, shared_at<Share>(kShare));
      __syncthreads();
    }
  }
}
