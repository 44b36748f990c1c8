// This rank's pairs, which go to blocks in tiles, and every rank's counts of them.
#pragma once

#include "common/integer_matrix.cuh"
#include "common/threads.cuh"
#include "placement/params.h"

using namespace kiln::placement;

constexpr int kWarps = kThreads / 32;
constexpr int kWarpPairs = 32 * kThreadPairs;
constexpr int kTilePairs = kThreads * kThreadPairs;
static_assert(kTilePairs < 1 << 16, "a tile's counts have 16 bits");

// Stands for an id that is no expert, and has a column of its own in counts of pairs.
constexpr int kNoExpert = kExperts;
static_assert(kCountColumns > kNoExpert && kCountColumns % 8 == 0);

// A warp has consecutive pairs, and takes 32 of them at each step.
KILN_DEVICE int pair_at(int step) {
  return blockIdx.x * kTilePairs + threadIdx.x / 32 * kWarpPairs + step * 32 + lane_index();
}

KILN_DEVICE void load_experts(const Params& params, int (&experts)[kThreadPairs]) {
  i64 ids[kThreadPairs];
#pragma unroll
  for (int step = 0; step < kThreadPairs; ++step) {
    const u32 pair = pair_at(step);
    ids[step] =
        pair < params.pairs ? load_integer(params.expert_ids, pair / kTopK, pair % kTopK) : -1;
  }
#pragma unroll
  for (int step = 0; step < kThreadPairs; ++step) {
    experts[step] = u64(ids[step]) < kExperts ? int(ids[step]) : kNoExpert;
  }
}

KILN_DEVICE int load_count(const Params& params, int rank, int expert) {
  return max(params.counts[rank * params.counts_stride + expert], 0);
}

// Over every kStride-th rank from `first`, which is below kStride.
template <int kStride>
KILN_DEVICE ExpertSums sum_counts(const Params& params, int expert, int first) {
  ExpertSums sums{};
#pragma unroll 16
  for (int step = 0; step < ceil_div(kRanks, kStride); ++step) {
    const int rank = first + step * kStride;
    const int count = rank < kRanks ? load_count(params, rank, expert) : 0;
    sums.all += count;
    sums.earlier += rank < params.rank ? count : 0;
  }
  return sums;
}

// Deals indices to the block. `visit` also gets the step, a constant that can index registers.
template <int kCount, typename Visit>
KILN_DEVICE void for_each_index(Visit visit) {
#pragma unroll
  for (int first = 0; first < kCount; first += kThreads) {
    if (first + threadIdx.x < kCount) visit(int(first + threadIdx.x), first / kThreads);
  }
}
