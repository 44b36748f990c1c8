// The order of a row's columns, and a block's search for a place in that order.
#pragma once

#include "common/memory.cuh"
#include "common/threads.cuh"

// Higher is better. No two columns have the same, so ties need no further thought.
using Rank = u64;

struct alignas(8) Candidate {
  float score;  // never NaN
  u32 column;

  KILN_DEVICE u32 order() const {
    const u32 bits = __float_as_uint(score + 0.0f);  // which turns -0 into 0
    return bits ^ (u32(int(bits) >> 31) | 0x80000000u);
  }
  KILN_DEVICE Rank rank() const { return Rank{order()} << 32 | ~column; }
};

KILN_DEVICE float score_of_order(u32 order) {
  return __uint_as_float(order >> 31 ? order ^ 0x80000000u : ~order);
}

// The lowest score that can be listed and can have this rank or a higher one.
KILN_DEVICE float least_score_from(Rank rank) {
  return fmaxf(score_of_order(rank >> 32), kLowestFloat);
}

struct Scratch {
  uint4 quads[kThreads];  // four bins of a histogram, or 128 bits of a bitmap
  u32 bits_before[kThreads];
  u32 warp_sums[32];
  uint2 warp_ranges[32];
  u32 found_bin;
  u32 found_above;
  u32 found_inside;
  u32 count;  // of the candidates offered to the list, which may be more than it holds
  Candidate list[kCapacity];  // SharedList finds it right behind the count

  KILN_DEVICE u32* words() { return reinterpret_cast<u32*>(quads); }
};

constexpr int kBins = 4 * kThreads;
constexpr int kDigitBits = [] {
  int bits = 0;
  while (1 << bits < kBins) ++bits;
  return bits;
}();
static_assert(1 << kDigitBits == kBins);

KILN_DEVICE Scratch& block_scratch() { return *reinterpret_cast<Scratch*>(dynamic_shared); }

// As block_prefix_sum, but the warps' sums take one instruction rather than five shuffles.
KILN_DEVICE PrefixSum<u32> prefix_count(u32 count, u32* warp_sums) {
  const u32 inclusive = warp_inclusive_sum(count);
  if (lane_index() == 31) warp_sums[threadIdx.x / 32] = inclusive;
  __syncthreads();
  const u32 of_warp = lane_index() < kThreads / 32 ? warp_sums[lane_index()] : 0;
  const u32 below = __reduce_add_sync(kAllLanes, lane_index() < threadIdx.x / 32 ? of_warp : 0);
  return {below + inclusive - count, __reduce_add_sync(kAllLanes, of_warp)};
}

// The lowest and highest order of any candidate.
template <typename ForEach>
KILN_DEVICE uint2 find_range(Scratch& scratch, ForEach for_each) {
  const auto of_warp = [](uint2 range) {
    return uint2{__reduce_min_sync(kAllLanes, range.x), __reduce_max_sync(kAllLanes, range.y)};
  };
  uint2 own{~0u, 0};
  for_each([&](Candidate candidate) {
    own = {min(own.x, candidate.order()), max(own.y, candidate.order())};
  });
  own = of_warp(own);
  if (lane_index() == 0) scratch.warp_ranges[threadIdx.x / 32] = own;
  __syncthreads();
  return of_warp(scratch.warp_ranges[lane_index() % (kThreads / 32)]);
}

// Radix select, for the whole block: a rank that `wanted` candidates reach, or up to `spare` more,
// or all if they are too few. for_each(visit) has the block's threads visit each candidate once.
// Digits count from the lowest candidate, so that the first already tells most of them apart.
template <typename ForEach>
KILN_DEVICE Rank find_cut(u32 wanted, u32 spare, Scratch& scratch, ForEach for_each) {
  scratch.quads[threadIdx.x] = {};
  const uint2 range = find_range(scratch, for_each);
  Rank cut = Rank{range.x} << 32;
#pragma unroll 1
  for (int open_bits = 64 - __clz(range.y - range.x);; open_bits -= kDigitBits) {
    const int shift = max(open_bits - kDigitBits, 0);
    const u32 digits = 1u << (open_bits - shift);
    // The best digit has the first bin.
    for_each([&](Candidate candidate) {
      const Rank digit = (candidate.rank() - cut) >> shift;
      if (candidate.rank() >= cut && digit < digits) {
        atomicAdd(scratch.words() + (kBins - 1 - u32(digit)), 1u);
      }
    });
    __syncthreads();

    const uint4 quad = scratch.quads[threadIdx.x];
    scratch.quads[threadIdx.x] = {};
    const u32 counts[4] = {quad.x, quad.y, quad.z, quad.w};
    const auto sum = prefix_count(quad.x + quad.y + quad.z + quad.w, scratch.warp_sums);
    if (sum.total <= wanted) return cut;
    u32 above = sum.before;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (above < wanted && wanted <= above + counts[i]) {
        scratch.found_bin = 4 * threadIdx.x + i;
        scratch.found_above = above;
        scratch.found_inside = counts[i];
      }
      above += counts[i];
    }
    __syncthreads();

    cut += Rank{kBins - 1 - scratch.found_bin} << shift;
    wanted -= scratch.found_above;
    if (scratch.found_inside <= wanted + spare) return cut;
  }
}

// Among the list's first entries. Its two uses share their code, since a short run spends much of
// its time fetching instructions.
__device__ __noinline__ Rank find_cut_in_list(u32 wanted, u32 spare, u32 entries) {
  Scratch& scratch = block_scratch();
  return find_cut(wanted, spare, scratch, [&](auto visit) {
#pragma unroll 2
    for (u32 i = threadIdx.x; i < entries; i += kThreads) visit(scratch.list[i]);
  });
}
