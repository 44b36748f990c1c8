// The threads that share one token's rows: a block, or for few tokens a cluster of blocks.
#pragma once

#include "common/pipeline.cuh"
#include "residual/arithmetic.cuh"

// Lane l gets the warp's sum of value l % kCount. Each step halves the values that a lane holds, so
// this takes about one shuffle a value rather than five.
template <int kCount, int kHalf = kCount / 2>
KILN_DEVICE float warp_sums(float (&values)[kCount]) {
  if constexpr (kHalf == 0) {
    return sum_lanes<kCount>(values[0]);
  } else {
    const bool upper = (lane_index() & kHalf) != 0;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const float given = upper ? values[i] : values[i + kHalf];
      const float kept = upper ? values[i + kHalf] : values[i];
      values[i] = kept + __shfl_xor_sync(kAllLanes, given, kHalf);
    }
    return warp_sums<kCount, kHalf / 2>(values);
  }
}

KILN_DEVICE float from_lane(float value, int lane) { return __shfl_sync(kAllLanes, value, lane); }

__device__ constexpr int power_of_two_from(int value) {
  return value <= 1 ? 1 : 2 * power_of_two_from(ceil_div(value, 2));
}

// To the same address in the block of this rank, whose barrier counts the bytes.
// A cluster's barrier would also wait for the thread's stores to global memory.
KILN_DEVICE void send_to_block(int rank, u32 address, float value, Barrier filled) {
  asm volatile(
      "{\n"
      ".reg .b32 target, barrier;\n"
      "mapa.shared::cluster.u32 target, %0, %3;\n"
      "mapa.shared::cluster.u32 barrier, %2, %3;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [target], %1, [barrier];\n"
      "}" ::"r"(address),
      "f"(value), "r"(filled.address), "r"(rank)
      : "memory");
}

// Every thread of the team constructs one, and makes the same calls.
template <int kWidth, int kBlocks = 1>
class Team {
  static constexpr int kMembers = kThreads * kBlocks;
  static constexpr int kWarps = kMembers / 32;

 public:
  static constexpr int kChunks = ceil_div(kWidth / kChunkElements, kMembers);  // of one thread

  static KILN_DEVICE int member() { return blockIdx.x % kBlocks * kThreads + threadIdx.x; }
  static KILN_DEVICE int column(int chunk) {
    return (chunk * kMembers + member()) * kChunkElements;
  }
  static KILN_DEVICE bool has(int chunk) {
    return (chunk + 1) * kMembers * kChunkElements <= kWidth || column(chunk) < kWidth;
  }

  KILN_DEVICE Team() {
    if constexpr (kBlocks > 1) {
      if (threadIdx.x < 2) barrier(threadIdx.x).init(1);
      publish_barriers();
      asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    }
  }

  // Lane l gets the team's sum of value l % kCount, with the same bits in every warp. Two buffers
  // take turns: no warp can start a third sum before all have finished reading the first.
  template <int kCount>
  KILN_DEVICE float sums(float (&values)[kCount]) {
    static_assert(32 % kCount == 0);
    const float of_warp = warp_sums(values);
    float* of_warps = scratch().sums[round_ % 2];
    float* own = of_warps + member() / 32 * kCount + lane_index() % kCount;
    if constexpr (kBlocks == 1) {
      if (lane_index() < kCount) *own = of_warp;
      __syncthreads();
    } else {
      if (round_ == 0) asm volatile("barrier.cluster.wait;" ::: "memory");
      const Barrier filled = barrier(round_ % 2);
      if (threadIdx.x == 0) filled.arrive_expecting(kWarps * kCount * sizeof(float));
      for (int rank = lane_index() / kCount; rank < kBlocks; rank += 32 / kCount) {
        send_to_block(rank, shared_address(own), of_warp, filled);
      }
      filled.wait(round_ / 2 % 2);
    }
    ++round_;
    float total = 0;
#pragma unroll
    for (int first = 0; first < kWarps * kCount; first += 32) {
      if (first + lane_index() < kWarps * kCount) total += of_warps[first + lane_index()];
    }
    return sum_lanes<kCount>(total);
  }

  KILN_DEVICE float sum(float value) {
    float values[] = {value};
    return sums(values);
  }

 private:
  struct Scratch {
    u64 barriers[2];
    float sums[2][kWarps * 32];
  };

  static KILN_DEVICE Scratch& scratch() {
    __shared__ Scratch shared;
    return shared;
  }

  static KILN_DEVICE Barrier barrier(int index) {
    return {shared_address(&scratch().barriers[index])};
  }

  u32 round_ = 0;
};
