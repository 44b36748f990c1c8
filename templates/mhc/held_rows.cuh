// A block's slice of `out`, held in shared memory until the other slices' squares are known. That
// saves writing it, and reading it back.
//
// Nothing promises that those slices' blocks run at the same time. So a block that has asked
// kPatience times stores its rows as they are from then on, and leaves them to the second kernel.
#pragma once

#include "mhc/out_norm.cuh"
#include "mhc/slice.cuh"

// Every thread of the block constructs one, and makes the same calls.
class HeldRows {
  static constexpr int kSlots = kHeldSteps > 0 ? kHeldSteps : 1;

 public:
  KILN_DEVICE explicit HeldRows(const Params& params)
      : holding_(kNormSteps > 0 && params.out_squares != nullptr),
        weight_(load_chunk_if(holding_ && lane_column() < kHidden,
                              params.norm_weight + lane_column())) {}

  KILN_DEVICE void put(const Params& params, int turn, uint4 mixed) const {
    if (holding_) return store_shared(address(turn), mixed);
    if (params.out.data != nullptr) store(params, turn, mixed);
  }

  // Once the squares of all turns before this one are published. It makes room for kNormSteps more,
  // or after the last turn stores everything.
  KILN_DEVICE void release(const Params& params, int turn, bool all) {
    if (!holding_ || (!all && turn - oldest_ < kHeldSteps)) return;
    const int end = all ? turn : oldest_ + kNormSteps;
    holding_ = wait_for_factors(params, end);
#pragma unroll 2
    for (int held = oldest_; held < (holding_ ? end : turn); ++held) {
      const uint4 mixed = load_shared(address(held));
      store(params, held, holding_ ? normalized(mixed, factor(held), weight_) : mixed);
    }
    if (holding_) oldest_ = end;
  }

  KILN_DEVICE void report(const Params& params) const {
    if (kNormSteps == 0 || params.out_squares == nullptr || threadIdx.x != 0) return;
    params.first_steps_left[blockIdx.x] = step_of(oldest_);
  }

 private:
  static KILN_DEVICE u32 address(int turn) {
    return shared_address(dynamic_shared) + kLayout.held_rows() +
           16 * (u32(turn) % kSlots * kThreads + threadIdx.x);
  }

  static KILN_DEVICE float& factor(int turn) {
    float* factors = reinterpret_cast<float*>(dynamic_shared + kLayout.held_factors());
    return factors[u32(turn) % kSlots * kStepTokens + lane_index() / 4];
  }

  static KILN_DEVICE void store(const Params& params, int turn, uint4 chunk) {
    const int token = first_token(turn) + lane_index() / 4;
    store_row_chunk_if(token < params.tokens && lane_column() < kHidden,
                       params.out.at(token) + lane_column(), chunk);
  }

  KILN_DEVICE bool wait_for_factors(const Params& params, int end) const {
    bool known = true;
#pragma unroll 1
    for (int turn = oldest_ + threadIdx.x / 32; turn < end && known; turn += kWarps) {
      float value = 0;
      known = false;
#pragma unroll 1
      for (int asked = 0; asked < kPatience && !known; ++asked) {
        known = read_inverse_rms(value, params, step_of(turn));
      }
      if (lane_index() % 4 == 0) factor(turn) = value;
    }
    return __syncthreads_and(known) != 0;
  }

  bool holding_;
  uint4 weight_;
  int oldest_ = 0;  // the first turn that has not left normalised
};
