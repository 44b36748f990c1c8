// A histogram over all blocks of a row. Each block sends its running sums to all, so a round costs
// one trip between SMs, and tells a block where its winners start as well.
#pragma once

#include "common/cluster.cuh"
#include "top_k/params.h"

// More bins would save a round now and then, but make each round's messages slower.
constexpr int kTallyBits = 8;
constexpr int kTallyBins = 1 << kTallyBits;
static_assert(kTallyBins * sizeof(short) == kiln::top_k::kHistogramBytes);

KILN_DEVICE u32 block_of_row() { return blockIdx.x % kRowBlocks; }

// The first bin at which the running sum reaches what is wanted, or else the total.
struct alignas(16) Crossing {
  u32 bin;
  u32 total;
  u32 above;  // in the bins before it
  u32 inside;
  u32 above_in_earlier_blocks;
  u32 inside_in_earlier_blocks;
};

// Rounds alternate between two of everything, since a block may be one round ahead of another.
// Counts have 16 bits, which is enough for the columns that shared memory holds.
struct Tally {
  alignas(16) u32 bin_pairs[2][kTallyBins / 2];
  alignas(16) unsigned short running_sums[2][kRowBlocks][kTallyBins];
  u64 barriers[2];
  Crossing crossing;

  // For the whole cluster. A barrier of the block must come before the first count.
  KILN_DEVICE void open() {
    clear(0);
    if constexpr (kRowBlocks > 1) {
      if (threadIdx.x < 2) barrier(threadIdx.x).init(1);
      asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed;" ::
                       : "memory");
    }
  }

  KILN_DEVICE void count(u32 round, u32 bin) {
    atomicAdd(&bin_pairs[round % 2][bin / 2], 1u << bin % 2 * 16);
  }

  // For the whole cluster. On return nothing is under way to this block, so it may exit.
  KILN_DEVICE Crossing close(u32 round, u32 wanted) {
    if constexpr (kRowBlocks > 1) {
      if (round == 0) asm volatile("barrier.cluster.wait;" ::: "memory");
    }
    __syncthreads();
    if (threadIdx.x < 32 * kRowBlocks) send(round, threadIdx.x / 32);
    clear(round + 1);
    if (threadIdx.x < 32) search(round, wanted);
    __syncthreads();
    return crossing;
  }

 private:
  static constexpr int kLaneBins = kTallyBins / 32;
  static_assert(kLaneBins * sizeof(short) == sizeof(uint4));

  KILN_DEVICE Barrier barrier(u32 round) { return {shared_address(&barriers[round % 2])}; }

  KILN_DEVICE void clear(u32 round) {
#pragma unroll
    for (int first = 0; first < kTallyBins / 2; first += kThreads) {
      const u32 pair = first + threadIdx.x;
      if (pair < kTallyBins / 2) bin_pairs[round % 2][pair] = 0;
    }
  }

  // For one warp.
  KILN_DEVICE void send(u32 round, u32 block) {
    constexpr u32 kBothHalves = 0x10001;
    const uint4 pairs = load_shared(shared_address(bin_pairs[round % 2]) + 16 * lane_index());
    const u32 own = (pairs.x + pairs.y + pairs.z + pairs.w) * kBothHalves >> 16;
    u32 before = warp_inclusive_sum(own) - own;
    const auto run_on = [&](u32 pair) {
      const u32 sums = (pair + before) * kBothHalves;
      before = sums >> 16;
      return sums;
    };
    const uint4 sums{run_on(pairs.x), run_on(pairs.y), run_on(pairs.z), run_on(pairs.w)};
    const u32 target = shared_address(running_sums[round % 2][block_of_row()]) + 16 * lane_index();
    deliver(block, target, sums, barrier(round));
  }

  static KILN_DEVICE void deliver(u32 block, u32 target, uint4 quad, Barrier barrier) {
    if constexpr (kRowBlocks > 1) {
      asm volatile(
          "{\n"
          ".reg .b32 target, barrier;\n"
          "mapa.shared::cluster.u32 target, %1, %0;\n"
          "mapa.shared::cluster.u32 barrier, %2, %0;\n"
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
          "[target], {%3, %4, %5, %6}, [barrier];\n"
          "}" ::"r"(block),
          "r"(target), "r"(barrier.address), "r"(quad.x), "r"(quad.y), "r"(quad.z), "r"(quad.w)
          : "memory");
    } else {
      store_shared(target, quad);
    }
  }

  // Over all blocks, and over the earlier ones.
  KILN_DEVICE uint2 sums_through(u32 round, int bin) const {
    uint2 sums{};
#pragma unroll
    for (int block = 0; block < kRowBlocks; ++block) {
      const u32 sum = bin >= 0 ? running_sums[round % 2][block][bin] : 0;
      sums.x += sum;
      sums.y += block < block_of_row() ? sum : 0;
    }
    return sums;
  }

  // For one warp: first among the lanes' groups of bins, then within one group.
  KILN_DEVICE void search(u32 round, u32 wanted) {
    if constexpr (kRowBlocks > 1) {
      if (lane_index() == 0) barrier(round).arrive_expecting(sizeof running_sums[0]);
      barrier(round).wait(round / 2 % 2);
    }
    __syncwarp();
    const u32 through_group = sums_through(round, (lane_index() + 1) * kLaneBins - 1).x;
    const u32 total = __shfl_sync(kAllLanes, through_group, 31);
    wanted = min(wanted, total);
    const int group = __popc(__ballot_sync(kAllLanes, through_group < wanted));
    const int bin = group * kLaneBins + lane_index() % kLaneBins;
    const uint2 above = sums_through(round, bin - 1);
    const uint2 through = sums_through(round, bin);
    if (lane_index() < kLaneBins && (bin == 0 || above.x < wanted) && wanted <= through.x) {
      crossing = {u32(bin), total, above.x, through.x - above.x, above.y, through.y - above.y};
    }
  }
};
