// Selects from a row that fits in its blocks' shared memory. With few rows latency bounds the time,
// so the row is read in one trip, and all blocks share every step.
//
// A thread owns consecutive columns and keeps a bit for each that is still open, at first those
// above a sampled bound. Rounds of a radix select, usually two, turn open bits into winning ones or
// clear them. Bits are in the order of their columns, so nothing needs sorting.
#pragma once

#include "top_k/gather.cuh"
#include "top_k/slots.cuh"
#include "top_k/tally.cuh"

constexpr u32 kStagedColumns = 4 * kStagedVectors * kThreads * kRowBlocks;
constexpr u32 kFewThreads = kThreads < 512 ? kThreads : 512;
constexpr int kSamplingWarps = kFewThreads / 32;

// Of each block. A warp's fixed work outweighs that for its columns, so needless warps leave.
KILN_DEVICE u32 threads_for(const Row& row) {
  return row.length <= 4 * kStagedVectors * kFewThreads * kRowBlocks ? kFewThreads : kThreads;
}

struct Staging {
  Tally tally;
  alignas(16) u32 sampled_lows[16];
  u32 sampled_highs[16];
  u32 warp_sums[32];
  float4 vectors[kStagedVectors == 0 ? 1 : kStagedVectors * kThreads];
};
static_assert(kStagedVectors == 0 || sizeof(Staging) <= kSharedBytes);

// A bit for each of a thread's columns.
using Mask = u32;
static_assert(4 * kStagedVectors <= 32);

KILN_DEVICE int highest_bit(Mask mask) { return 31 - __clz(mask); }

// The orders that are still open, and how they fall into bins. The best have the first bin.
struct Window {
  u32 low;
  u32 span;  // the highest, less the lowest
  int shift;

  // Those above the bound. What lies beyond `likely_high` may share the first bin.
  KILN_DEVICE Window(float bound, u32 likely_high)
      : low(Candidate{bound}.order() + 1), span(~low), shift(shift_for(likely_high - low)) {}

  KILN_DEVICE u32 bin_of(u32 order) const {
    return kTallyBins - 1 - min((order - low) >> shift, u32(kTallyBins - 1));
  }

  KILN_DEVICE void narrow_to(u32 bin) {
    const u32 below = (kTallyBins - 1 - bin) << shift;
    low += below;
    span = bin == 0 ? span - below : min(span - below, (1u << shift) - 1);
    shift = shift_for(span);
  }

 private:
  static KILN_DEVICE int shift_for(u32 span) { return max(32 - kTallyBits - __clz(span), 0); }
};

// Four neighbouring scores for each thread. Every warp's are spread over the row, and every block
// has the same.
struct Sample {
  static constexpr int kLastPlace = 24;

  int place;  // among a warp's maxima, that nearly always lies below the row's last winner
  float4 scores;

  KILN_DEVICE explicit Sample(const Row& row) {
    constexpr u32 kStrata = 32 * kSamplingWarps;
    const float winners = __fdividef(128.0f * kTopK, max(row.length, 1u));
    const float margin = (winners * rsqrtf(winners) + 1) * 4 * rsqrtf(kSamplingWarps);
    place = ceilf(winners + margin + 0.3f);
    if (place > kLastPlace || threadIdx.x >= kStrata) return;
    const u32 stratum = lane_index() * kSamplingWarps + threadIdx.x / 32;
    // Uneven, lest the samples keep step with a pattern in the row.
    const u32 fraction = stratum * u32((1ull << 32) / kStrata) + stratum * 0x9e3779b9u / kStrata;
    scores = reinterpret_cast<const float4*>(row.scores)[__umulhi(fraction, row.length / 4)];
  }

  // For the whole block: the orders of the warps' median at that place, and of the best sample.
  KILN_DEVICE uint2 range(Staging& staging) const {
    if (place <= kLastPlace && threadIdx.x < 32 * kSamplingWarps) {
      const float best = fmaxf(fmaxf(scores.x, scores.y), fmaxf(scores.z, scores.w));
      u32 order = Candidate{fmaxf(best, minus_infinity())}.order();
      u32 reached = __reduce_max_sync(kAllLanes, order);
      if (lane_index() == 0) staging.sampled_highs[threadIdx.x / 32] = reached;
#pragma unroll 1
      for (int left = place; left > 1; --left) {
        order = order == reached ? 0 : order;
        reached = __reduce_max_sync(kAllLanes, order);
      }
      if (lane_index() == 0) staging.sampled_lows[threadIdx.x / 32] = reached;
    }
    __syncthreads();
    if (place > kLastPlace) return {0, ~0u};
    const u32 own = staging.sampled_lows[lane_index() % kSamplingWarps];
    int reaching = 0;
#pragma unroll
    for (int warp = 0; warp < kSamplingWarps; ++warp) reaching += staging.sampled_lows[warp] >= own;
    return {__reduce_max_sync(kAllLanes, reaching > kSamplingWarps / 2 ? own : 0),
            __reduce_max_sync(kAllLanes, staging.sampled_highs[lane_index() % kSamplingWarps])};
  }
};

KILN_DEVICE u32 vectors_for(const Row& row, u32 threads) {
  // Dividing by constants takes no time.
  const u32 vectors = threads == kThreads ? ceil_div<u32>(row.length, 4 * kThreads * kRowBlocks)
                                          : ceil_div<u32>(row.length, 4 * kFewThreads * kRowBlocks);
  return max(vectors, 1u);
}

// A thread's columns. A shorter row gives each thread fewer.
struct Slice {
  u32 vectors;
  u32 first_column;
  const float4* staged;

  // It starts the warp's copies.
  KILN_DEVICE Slice(const Row& row, u32 threads, Staging& staging)
      : vectors(vectors_for(row, threads)),
        first_column(4 * vectors * (block_of_row() * threads + threadIdx.x)),
        staged(staging.vectors + vectors * threadIdx.x) {
    const u32 back = (vectors - 1) * lane_index();  // to the lane's place in the warp's first load
    const u32 column = first_column - 4 * back;
    const int bytes_left = 4 * int(row.length - column);
#pragma unroll
    for (int i = 0; i < kStagedVectors; ++i) {
      const int bytes = min(bytes_left - 512 * i, 16);
      if (i >= vectors || bytes <= 0) continue;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                       shared_address(staged - back) + 512 * i),
                   "l"(row.scores + column + 128 * i), "r"(bytes)
                   : "memory");
    }
    commit_copies();
  }

  KILN_DEVICE u32 order_of(int bit) const {
    return Candidate{reinterpret_cast<const float*>(staged)[bit]}.order();
  }

  // The bound is neither NaN nor -0.
  KILN_DEVICE Mask above(float bound, u32 length) const {
    // Lanes start at different vectors, so that they read different banks.
    const u32 turn = lane_index() % 8 * min(vectors & -vectors, 8u) / 8;
    Mask mask = 0;
    // The GPU's arithmetic gives NaN a positive sign.
    const auto push = [&](float score) {
      mask = mask << 1 | __float_as_uint(__fsub_rn(bound, score)) >> 31;
    };
    u32 index = turn;
#pragma unroll 4
    for (u32 i = 0; i < vectors; ++i) {
      index = min(index - 1, vectors - 1);
      const float4 vector = staged[index];
      push(vector.w);
      push(vector.z);
      push(vector.y);
      push(vector.x);
    }
    mask = mask << 4 * turn | mask >> 1 >> (4 * (vectors - turn) - 1);
    const int columns = min(int(length - first_column), int(4 * vectors));
    return columns > 0 ? mask & ~Mask{0} >> (32 - columns) : 0;
  }
};

// Of the open columns, which are tied or just enough, the first `wanted` win too.
struct Selection {
  Mask won = 0;
  Mask open = 0;
  u32 wanted = kTopK;
  u32 lacking = 0;
  u32 won_in_earlier_blocks = 0;
  u32 open_in_earlier_blocks = 0;

  // Settles the columns outside the window, and calls visit(order) for the others.
  template <typename Visit>
  KILN_DEVICE void sift(const Slice& slice, const Window& window, Visit visit) {
#pragma unroll 1
    for (Mask left = open; left != 0;) {
      const int place = highest_bit(left);
      const Mask bit = Mask{1} << place;
      left ^= bit;
      const u32 order = slice.order_of(place);
      if (order - window.low <= window.span) {
        visit(order);
      } else {
        open ^= bit;
        won |= order > window.low ? bit : 0;
      }
    }
  }
};

KILN_DEVICE Selection select_in_rounds(const Row& row, const Slice& slice, uint2 likely,
                                       Tally& tally) {
  // Two steps down, since -0 stands between 0 and the next lower score.
  float bound = fmaxf(score_of_order(max(likely.x, 2u) - 2), minus_infinity()) + 0.0f;
  Window window(bound, likely.y);
  Selection selection;
  bool is_fresh = true;
  bool is_settled = false;
#pragma unroll 1
  for (u32 round = 0;; ++round) {
    if (is_fresh) selection.open = slice.above(bound, row.length);
    selection.sift(slice, window, [&](u32 order) {
      if (!is_settled) tally.count(round, window.bin_of(order));
    });
    if (is_settled) return selection;

    const Crossing crossing = tally.close(round, selection.wanted);
    is_fresh = crossing.total < selection.wanted && bound > minus_infinity();
    if (is_fresh) {
      bound = minus_infinity();
      window = Window(bound, ~0u);
      continue;
    }
    const u32 lacking = selection.wanted - min(selection.wanted, crossing.total);
    selection.lacking += lacking;
    selection.wanted -= lacking + crossing.above;
    selection.won_in_earlier_blocks += crossing.above_in_earlier_blocks;
    selection.open_in_earlier_blocks = crossing.inside_in_earlier_blocks;
    window.narrow_to(crossing.bin);
    is_settled = crossing.inside == selection.wanted || window.span == 0;
  }
}

KILN_DEVICE void select_staged_row(const Row& row, const PagedBatch& batch, int request,
                                   int* indices) {
  Staging& staging = *reinterpret_cast<Staging*>(dynamic_shared);
  const u32 threads = threads_for(row);
  if (threadIdx.x >= threads) return;
  staging.tally.open();
  const Sample sample(row);
  const Slice slice(row, threads, staging);
  const NearPages pages(batch, request, slice.first_column, row.length);
  const uint2 likely = sample.range(staging);
  wait_for_copies<0>();
  __syncwarp();
  Selection selection = select_in_rounds(row, slice, likely, staging.tally);

  const u32 both = __popc(selection.won) | __popc(selection.open) << 16;
  const u32 before = prefix_count(both, staging.warp_sums).before;
  u32 open_before = selection.open_in_earlier_blocks + (before >> 16);
#pragma unroll 1
  for (; open_before < selection.wanted && selection.open != 0; ++open_before) {
    selection.won |= selection.open & -selection.open;
    selection.open &= selection.open - 1;
  }
  u32 place = selection.won_in_earlier_blocks + (before & 0xffff) + (both & 0xffff) +
              min(open_before, selection.wanted);
#pragma unroll 1
  while (selection.won != 0) {
    const int bit = highest_bit(selection.won);
    selection.won ^= Mask{1} << bit;
    indices[--place] = pages.index_of(slice.first_column + bit);
  }
#pragma unroll 1
  for (u32 i = block_of_row() * threads + threadIdx.x; i < selection.lacking;
       i += kRowBlocks * threads) {
    indices[kTopK - 1 - i] = -1;
  }
}
