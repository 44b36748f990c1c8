// The columns of a row's kTopK best scores, for one block or one cluster. Memory bounds it.
//
// A sample gives a threshold. One pass over the row lists what reaches it, a radix select finds the
// winners in that list, and a bitmap of their columns puts them in order. The threshold and the
// list's order decide only the time that this takes, never the result. A row that fits in shared
// memory may take the path in staged.cuh instead.
#pragma once

#include "common/cluster.cuh"
#include "top_k/gather.cuh"
#include "top_k/params.h"
#include "top_k/staged.cuh"

using namespace kiln::top_k;

static_assert(sizeof(Scratch) <= kSharedBytes && kCapacity >= kTopK && kCapacity >= kThreads);

KILN_DEVICE void sync_row() {
  if constexpr (kRowBlocks > 1) {
    cluster_sync();
  } else {
    __syncthreads();
  }
}

// Each block of a cluster finds the same threshold, which it returns, and fills the first one's
// list.
KILN_DEVICE float gather_by_estimate(const Row& row, Scratch& scratch) {
  constexpr u32 kStride = kRowBlocks * Batch::kColumns;
  if (threadIdx.x == 0) scratch.count = 0;
  const float threshold = row.length > kCapacity ? estimate_threshold(row, scratch) : kLowestFloat;
  u32 first = block_of_row() * Batch::kColumns;
  Batch batch(row, first);
  sync_row();
#pragma unroll 1
  for (; first < row.length; first += kStride) {
    const Batch next(row, first + kStride);
    batch.offer(first, threshold, SharedList(scratch));
    batch = next;
  }
  sync_row();
  return threshold;
}

using HeldRow = BatchOf<kHeldVectors == 0 ? 1 : kHeldVectors>;

// The same for a row that fits in the block's registers, and so is read once.
KILN_DEVICE float gather_held_row(const Row& row, Scratch& scratch) {
  static_assert(kHeldVectors == 0 || (kRowBlocks == 1 && kSamplePeriod == 1));
  const HeldRow held(row, 0);
  if (threadIdx.x == 0) scratch.count = 0;
  float best = minus_infinity();
#pragma unroll
  for (const float score : held.scores) best = fmaxf(best, score);
  const float threshold = threshold_of_maxima(best, scratch);
  __syncthreads();
  held.offer(0, threshold, SharedList(scratch));
  __syncthreads();
  return threshold;
}

// In place of find_cut_in_list and put_in_order, for a short list: a candidate's rank is the number
// of better ones, and a winner's place the number of winners to its left.
template <typename Write>
KILN_DEVICE void select_by_counting(u32 listed, Scratch& scratch, Write write) {
  static_assert(kCountedEntries == 0 || kTopK <= kThreads);
  u32* const winners = scratch.words();
#pragma unroll 1
  for (u32 i = threadIdx.x; i < listed; i += kThreads) {
    const Candidate own = scratch.list[i];
    u32 better = 0;
#pragma unroll 4
    for (u32 j = 0; j < listed; ++j) {
      const Candidate other = scratch.list[j];
      better += other.score > own.score || (other.score == own.score && other.column < own.column);
    }
    if (better < kTopK) winners[better] = own.column;
  }
  if (threadIdx.x >= listed) winners[threadIdx.x] = ~0u;
  __syncthreads();
  if (threadIdx.x >= min(listed, u32(kTopK))) return;
  const u32 column = winners[threadIdx.x];
  u32 place = 0;
#pragma unroll 16
  for (int i = 0; i < kTopK; ++i) place += winners[i] < column;
  write(place, column);
}

KILN_DEVICE u32 count_bits(uint4 quad) {
  return __popc(quad.x) + __popc(quad.y) + __popc(quad.z) + __popc(quad.w);
}

KILN_DEVICE u32 count_bits_below(uint4 quad, u32 bit) {
  const auto below = [&](int word) {
    return __funnelshift_lc(~0u, 0, max(int(bit) - 32 * word, 0));
  };
  return count_bits({quad.x & below(0), quad.y & below(1), quad.z & below(2), quad.w & below(3)});
}

// Calls write(place, column) for the listed candidates that reach the cut, by ascending column.
template <typename Write>
KILN_DEVICE void put_in_order(u32 listed, Rank cut, u32 columns, Scratch& scratch, Write write) {
  constexpr u32 kQuadBits = 128;
  constexpr u32 kWindow = kQuadBits * kThreads;
  u32 placed = 0;
#pragma unroll 1
  for (u32 first = 0; first < columns; first += kWindow) {
    const auto for_each_winner = [&](auto visit) {
#pragma unroll 2
      for (u32 i = threadIdx.x; i < listed; i += kThreads) {
        const Candidate candidate = scratch.list[i];
        if (candidate.column - first < kWindow && candidate.rank() >= cut) {
          visit(candidate.column - first);
        }
      }
    };
    if (first > 0) __syncthreads();
    scratch.quads[threadIdx.x] = {};
    __syncthreads();
    for_each_winner([&](u32 bit) { atomicOr(scratch.words() + bit / 32, 1u << bit % 32); });
    __syncthreads();
    const auto sum = prefix_count(count_bits(scratch.quads[threadIdx.x]), scratch.warp_sums);
    scratch.bits_before[threadIdx.x] = placed + sum.before;
    placed += sum.total;
    __syncthreads();
    for_each_winner([&](u32 bit) {
      const u32 quad = bit / kQuadBits;
      write(scratch.bits_before[quad] + count_bits_below(scratch.quads[quad], bit % kQuadBits),
            first + bit);
    });
  }
}

KILN_DEVICE void select_row(const Params& params) {
  Scratch& scratch = block_scratch();
  // A prompt's last rows are its longest, and the likeliest to be in L2 still.
  const u32 row_index = (gridDim.x - 1 - blockIdx.x) / kRowBlocks;
  const u32 token = row_index / kHeads;
  const auto row_of = [&](const auto& rows) {
    return rows.data + token * rows.token_stride + row_index % kHeads * rows.head_stride;
  };
  join_kernel_chain();
  const int length = params.lens != nullptr ? params.lens[token] : params.columns;
  const int request = kListsSlots ? request_of_token(params.batch, token) : 0;
  const Row row{row_of(params.scores),
                u32(request == kNoRequest ? 0 : clamp(length, 0, params.columns))};

  const bool is_held = kHeldVectors > 0 && row.length <= HeldRow::kColumns;
  if constexpr (kStagedVectors > 0) {
    if (!is_held && row.length <= kStagedColumns) {
      select_staged_row(row, params.batch, request, row_of(params.indices));
      return;
    }
  }

  const float threshold =
      is_held ? gather_held_row(row, scratch) : gather_by_estimate(row, scratch);
  if (block_of_row() != 0) return;
  if constexpr (kListsSlots) prefetch_pages(params.batch, request, row.length);
  u32 listed = scratch.count;
  if (listed > kCapacity || (listed < kTopK && threshold > kLowestFloat)) {
    gather_exactly(row, listed < kTopK ? kLowestFloat : threshold, scratch);
    listed = scratch.count;
  }

  int* indices = row_of(params.indices);
  const auto write = [&](u32 place, u32 column) {
    indices[place] = index_of_column(params.batch, request, column);
  };
  if (kCountedEntries > 0 && listed <= kCountedEntries) {
    select_by_counting(listed, scratch, write);
  } else {
    const Rank cut = listed > kTopK ? find_cut_in_list(kTopK, 0, listed) : 0;
    put_in_order(listed, cut, row.length, scratch, write);
  }
  for (u32 place = listed + threadIdx.x; place < kTopK; place += kThreads) indices[place] = -1;
}
