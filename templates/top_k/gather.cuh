// Narrows a row to a list of candidates in shared memory, in no particular order.
#pragma once

#include "top_k/ranks.cuh"

struct Row {
  const float* scores;
  u32 length;
};

// For the whole block: a score that at least kSampleRank of the threads' maxima reach, and few
// more.
KILN_DEVICE float threshold_of_maxima(float best, Scratch& scratch) {
  if constexpr (kWarpThreshold) {
    u32 order = Candidate{best}.order();
    if constexpr (kThreads > 32) {
      // A lane stands for that lane of every warp.
      scratch.words()[threadIdx.x] = order;
      __syncthreads();
#pragma unroll
      for (int first = 0; first < kThreads; first += 32) {
        order = max(order, scratch.words()[first + lane_index()]);
      }
    }
    // Equal maxima leave together, which only lowers the threshold.
#pragma unroll
    for (int place = 1; place < kSampleRank; ++place) {
      order = order == __reduce_max_sync(kAllLanes, order) ? 0 : order;
    }
    return least_score_from(Rank{__reduce_max_sync(kAllLanes, order)} << 32);
  } else {
    scratch.list[threadIdx.x] = {best, threadIdx.x};
    return least_score_from(find_cut_in_list(kSampleRank, kSampleRank / 16, kThreads));
  }
}

// A score that somewhat more than kTopK columns will reach, nearly always. One 32-byte sector in
// kSamplePeriod is read.
KILN_DEVICE float estimate_threshold(const Row& row, Scratch& scratch) {
  constexpr u32 kSectorScores = 8;
  const u32 samples = ceil_div(row.length, kSectorScores * kSamplePeriod) * kSectorScores;
  float best = minus_infinity();
#pragma unroll 4
  for (u32 sample = threadIdx.x; sample < samples; sample += kThreads) {
    const u32 period = sample / kSectorScores;
    // Uneven, lest the samples keep step with a pattern in the row.
    const u32 sector = period * kSamplePeriod + __umulhi(period * 0x9e3779b9u, kSamplePeriod);
    const u32 column = sector * kSectorScores + sample % kSectorScores;
    best = fmaxf(best, column < row.length ? row.scores[column] : minus_infinity());
  }
  if constexpr (kRowBlocks > 1) {
    // Memory would idle during the search.
    const u32 column = (blockIdx.x % kRowBlocks * kThreads + threadIdx.x) * 2 * kSectorScores;
    if (column < row.length) prefetch_to_l2(row.scores + column);
  }
  return threshold_of_maxima(best, scratch);
}

#define KILN_STORE_IF_REACHING(space)                               \
  asm volatile(                                                     \
      "{\n.reg .pred reaches;\n"                                    \
      "setp.ge.f32 reaches, %1, %3;\n"                              \
      "@reaches st." space                                          \
      ".v2.b32 [%0], {%1, %2};\n"                                   \
      "@reaches add.u32 %0, %0, 8;\n}"                              \
      : "+r"(address)                                               \
      : "f"(candidate.score), "r"(candidate.column), "f"(threshold) \
      : "memory")

// The list of the row's first block. Given pointers, the compiler would work out its address anew
// for every store.
struct SharedList {
  u32 count;  // the address of Scratch::count

  KILN_DEVICE explicit SharedList(Scratch& scratch) : count(shared_address(&scratch.count)) {
    if constexpr (kRowBlocks > 1) asm("mapa.shared::cluster.u32 %0, %0, 0;" : "+r"(count));
  }

  KILN_DEVICE u32 reserve(u32 places) const {
    u32 first;
    if constexpr (kRowBlocks > 1) {
      asm volatile("atom.shared::cluster.add.u32 %0, [%1], %2;"
                   : "=r"(first)
                   : "r"(count), "r"(places));
    } else {
      asm volatile("atom.shared.add.u32 %0, [%1], %2;" : "=r"(first) : "r"(count), "r"(places));
    }
    return first;
  }

  KILN_DEVICE u32 address_of(u32 place) const { return count + 4 + place * sizeof(Candidate); }

  // Then it advances the address.
  static KILN_DEVICE void store_if_reaching(float threshold, Candidate candidate, u32& address) {
    if constexpr (kRowBlocks > 1) {
      KILN_STORE_IF_REACHING("shared::cluster");
    } else {
      KILN_STORE_IF_REACHING("shared");
    }
  }
};

// A thread's part of the columns that its block has in flight.
template <int kLoads>
struct BatchOf {
  static constexpr u32 kColumns = 4 * kLoads * kThreads;

  float scores[4 * kLoads];

  // From the thread's first column.
  static KILN_DEVICE int offset(int i) { return i / 4 * 4 * kThreads + i % 4; }
  static KILN_DEVICE u32 column(u32 first, int i) { return first + 4 * threadIdx.x + offset(i); }

  KILN_DEVICE BatchOf(const Row& row, u32 first) {
    const float* own = row.scores + column(first, 0);
    if (first + kColumns <= row.length) {
#pragma unroll
      for (int i = 0; i < 4 * kLoads; i += 4) {
        const float4 vector = __ldcs(reinterpret_cast<const float4*>(own + offset(i)));
        scores[i] = vector.x;
        scores[i + 1] = vector.y;
        scores[i + 2] = vector.z;
        scores[i + 3] = vector.w;
      }
    } else {
      const int left = row.length - column(first, 0);
#pragma unroll
      for (int i = 0; i < 4 * kLoads; ++i) {
        scores[i] = offset(i) < left ? own[offset(i)] : minus_infinity();
      }
    }
  }

  // For a whole warp. A list that overflows is of no use, so then only the count goes on.
  KILN_DEVICE void offer(u32 first, float threshold, const SharedList& list) const {
    float own = 0;  // as a float it takes one instruction less for each score
#pragma unroll
    for (const float score : scores) own += score >= threshold ? 1.0f : 0.0f;
    const u32 through_own = warp_inclusive_sum(u32(own));
    u32 end = 0;
    if (lane_index() == 31 && through_own > 0) end = list.reserve(through_own);
    end = __shfl_sync(kAllLanes, end, 31) + through_own;
    if (end > kCapacity) return;
    u32 address = list.address_of(end - u32(own));
#pragma unroll
    for (int i = 0; i < 4 * kLoads; ++i) {
      SharedList::store_if_reaching(threshold, {scores[i], column(first, i)}, address);
    }
  }
};

using Batch = BatchOf<kVectors>;

// For the rows that the estimate fails on: reads the row once for each digit, and lists the
// winners.
KILN_DEVICE void gather_exactly(const Row& row, float threshold, Scratch& scratch) {
  const auto for_each_column = [&](auto visit) {
#pragma unroll 1
    for (u32 first = 0; first < row.length; first += Batch::kColumns) {
      const Batch batch(row, first);
#pragma unroll
      for (int i = 0; i < 4 * kVectors; ++i) {
        if (batch.scores[i] >= threshold)
          visit(Candidate{batch.scores[i], Batch::column(first, i)});
      }
    }
  };
  const Rank cut = find_cut(kTopK, 0, scratch, for_each_column);
  if (threadIdx.x == 0) scratch.count = 0;
  __syncthreads();
  for_each_column([&](Candidate candidate) {
    if (candidate.rank() >= cut) scratch.list[atomicAdd(&scratch.count, 1u)] = candidate;
  });
  __syncthreads();
}
