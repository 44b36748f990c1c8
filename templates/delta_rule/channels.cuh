// The channels of q, k and v that a block reads, and their short convolution.
#pragma once

#include "common/meeting.cuh"
#include "delta_rule/gates.cuh"

constexpr int kGroup = kValueHeads / kHeads;                 // value heads that share a q and a k
constexpr int kHistory = kConvTaps > 0 ? kConvTaps - 1 : 0;  // earlier inputs that a token sees

// threadIdx.x, for code outside the innermost loops. The compiler would otherwise work out all that
// follows from it ahead of the enclosing loop, and then spill that to make room for the state.
KILN_DEVICE int fresh_thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0 && index < kThreads);
  return index;
}

// A block's share of one request: a value head, or some of its columns.
struct Share {
  Request request;
  int value_head;
  int first_column = 0;

  KILN_DEVICE int head() const { return value_head / kGroup; }
};

// A block numbers its channels from q's, through k's, to its columns of v.
struct Channel {
  const Element* inputs;  // of the request's first token
  i64 token_stride;
  int index;  // in conv_weight and conv_state

  KILN_DEVICE Channel(const Params& params, const Share& share, int channel) {
    // Without branches, so that the loads of several channels are in flight together.
    const bool is_value = channel >= 2 * kHeadDim;
    const TokenArray& array = params.qkv[is_value ? int{kV} : channel / kHeadDim];
    const int head = is_value ? share.value_head : share.head();
    const int column = is_value ? share.first_column + channel - 2 * kHeadDim : channel % kHeadDim;
    inputs = at(array, share.request.first_token, head) + column;
    token_stride = array.strides[0];
    index = column + (is_value ? 2 * kHeads * kHeadDim + head * kValueDim
                               : (channel / kHeadDim * kHeads + head) * kHeadDim);
  }

  // Positions count from the request's first token, and reach back to -kHistory.
  KILN_DEVICE Element input(const Params& params, const Request& request, int position) const {
    const bool is_new = kHistory == 0 || position >= 0;
    const Element* source =
        is_new ? inputs + position * token_stride
               : at(params.conv_state, request.slot, index, request.accepted + kHistory + position);
    return (is_new ? position < request.length : request.has_state) ? *source : 0;
  }

  KILN_DEVICE Element weight(const Params& params, int tap) const {
    return *at(params.conv_weight, index, tap);
  }
};

// Both are functions of the tap. The last input is the token's own.
template <typename Inputs, typename Taps>
KILN_DEVICE float convolve(Inputs input, Taps weight) {
  float sum = 0;
#pragma unroll
  for (int tap = 0; tap <= kHistory; ++tap) sum = fmaf(input(tap), weight(tap), sum);
  return silu(sum);
}

// Leaves in conv_state the inputs before the request's drafts, and then those. For a whole block,
// after a barrier that follows its last read of conv_state. Several blocks may read one head's q
// and k there, so the last of them writes.
template <int kColumns>
KILN_DEVICE void advance_conv_state(const Params& params, const Share& share) {
  constexpr int kReaders = kGroup * kValueDim / kColumns;
  const Request& request = share.request;
  bool is_last = true;
  if constexpr (kReaders > 1) {
    u64* meeting = params.meetings + i64{request.index} * kHeads + share.head();
    is_last = __syncthreads_or(threadIdx.x == 0 && arrives_last(meeting, kReaders));
  }
  for (int c = fresh_thread_index() + (is_last ? 0 : 2 * kHeadDim); c < 2 * kHeadDim + kColumns;
       c += kThreads) {
    const Channel channel(params, share, c);
    Element window[kHistory + kDraftTokens + 1];
#pragma unroll
    for (int i = 0; i < kHistory + kDraftTokens; ++i) {
      window[i] = channel.input(params, request, request.committed() - kHistory + i);
    }
#pragma unroll
    for (int i = 0; i < kHistory + kDraftTokens; ++i) {
      if (i < kHistory + request.drafts) {
        *at(params.conv_state, request.slot, channel.index, i) = window[i];
      }
    }
  }
}
