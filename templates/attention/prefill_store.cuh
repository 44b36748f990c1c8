// Ends a tile for a warp's 16 rows: into the output, the stash or partial rows.
#pragma once

#include "attention/prefill_stash.cuh"
#include "common/memory.cuh"
#include "common/threads.cuh"

// Of a row's pairs, so many are folded at a time, in the registers that the scores have left.
constexpr int kBatchEighths = 16;

// Narrow rows under a short window are stored so often that the shuffles cost more than writing a
// sector at a time does.
constexpr bool kStoresSectors =
    kWindow > 0 && kWindow <= 256 && kValueDim <= 64 && kEighths % 2 == 0;

// Predicated, as store_chunk_if is.
KILN_DEVICE void store_half_chunk_if(bool condition, void* target, u32 low, u32 high) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.b32 wanted, %0, 0;\n"
      "@wanted st.global.v2.b32 [%1], {%2, %3};\n"
      "}" ::"r"(int{condition}),
      "l"(target), "r"(low), "r"(high)
      : "memory");
}

// Four lanes with a pair from each of four eighths trade them, so that each has one eighth whole.
KILN_DEVICE uint4 gather_eighth(u32* pairs) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane_index() & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const int high = low + distance;
      const u32 received = __shfl_xor_sync(kAllLanes, upper ? pairs[low] : pairs[high], distance);
      pairs[low] = upper ? received : pairs[low];
      pairs[high] = upper ? pairs[high] : received;
    }
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// `sums` is the lane's first accumulator of the row.
KILN_DEVICE void store_partial_row(float* row, const Tile& tile, RowSoftmax softmax,
                                   const float* sums) {
  float2* pairs = reinterpret_cast<float2*>(row + tile.first_dim) + lane_index() % 4;
  store_softmax(row, softmax, lane_index() % 2);
#pragma unroll
  for (int i = 0; i < kEighths; ++i) pairs[4 * i] = {sums[4 * i], sums[4 * i + 1]};
}

// A batch of a row's sums, from eighth kFirst on. They are copies, since ptxas spills accumulators
// that change under a branch.
template <int kFirst>
struct SumBatch {
  static constexpr int kCount =
      kFirst + kBatchEighths < kEighths ? kBatchEighths : kEighths - kFirst;

  float2 pairs[kCount];

  KILN_DEVICE explicit SumBatch(const float* sums) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      pairs[i] = {sums[4 * (kFirst + i)], sums[4 * (kFirst + i) + 1]};
  }

  KILN_DEVICE void fold(RowStash& stash, FoldWeights weights) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float2 kept = stash.pair(kFirst + i);
      pairs[i] = {weights.fold(kept.x, pairs[i].x), weights.fold(kept.y, pairs[i].y)};
    }
  }

  KILN_DEVICE void keep(RowStash& stash) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) stash.pair(kFirst + i) = pairs[i];
  }

  // `target` is where this lane's eighth of the row's first four goes.
  KILN_DEVICE void write(char* target, bool exists, float factor) const {
#pragma unroll
    for (int first = 0; first < kCount; first += 4) {
      u32 packed[4] = {};
#pragma unroll
      for (int i = first; i < first + 4 && i < kCount; ++i) {
        packed[i - first] = output_pair(pairs[i].x, pairs[i].y, factor);
      }
      store_chunk_if(exists && (first + 4 <= kCount || first + lane_index() % 4 < kCount),
                     target + 16 * (kFirst + first), gather_eighth(packed));
    }
  }

  // Of two eighths, even lanes write the first and odd lanes the second. `target` is where this
  // lane's part of the row's first two goes.
  KILN_DEVICE void write_sectors(char* target, bool exists, float factor) const {
    const bool odd = lane_index() & 1;
#pragma unroll
    for (int i = 0; i + 1 < kCount; i += 2) {
      const u32 first = output_pair(pairs[i].x, pairs[i].y, factor);
      const u32 second = output_pair(pairs[i + 1].x, pairs[i + 1].y, factor);
      const u32 received = __shfl_xor_sync(kAllLanes, odd ? first : second, 1);
      store_half_chunk_if(exists, target + 16 * (kFirst + i), odd ? received : first,
                          odd ? second : received);
    }
  }
};

template <int kFirst = 0, typename Use>
KILN_DEVICE void for_each_batch(const float* sums, Use use) {
  use(SumBatch<kFirst>(sums));
  if constexpr (kFirst + kBatchEighths < kEighths)
    for_each_batch<kFirst + kBatchEighths>(sums, use);
}

KILN_DEVICE void store_row(const PrefillParams& params, const Tile& tile, int row, RowStash& stash,
                           RowSoftmax softmax, const float* sums) {
  const bool exists = tile.has_row(row);
  if (tile.partial_row != kNotSpread) {
    float* partial_row = params.partials + (tile.partial_row + row) * kPartialRowFloats;
    if (exists) store_partial_row(partial_row, tile, softmax, sums);
    return;
  }

  const bool resumes = kCutsKeys && tile.resumes;
  FoldWeights weights{};
  if (resumes) {
    RowSoftmax earlier = stash.softmax();
    weights = earlier.absorb(softmax);
    softmax = earlier;
  }

  if (kCutsKeys && tile.continues) {
    __syncwarp();
    stash.softmax() = softmax;
    for_each_batch(sums, [&](auto batch) {
      if (resumes) batch.fold(stash, weights);
      batch.keep(stash);
    });
    return;
  }
  const int quad = lane_index() % 4;
  const RowPlace place = tile.place(row);
  const float factor = finish_row(params.output, place, softmax, exists && quad == 0);
  char* target = token_address(params.output.out, place.token, place.head) +
                 (kStoresSectors ? quad % 2 * 16 + quad / 2 * 8 : 16 * quad);
  if constexpr (kSlices > 1) target += tile.first_dim * sizeof(Element);
  for_each_batch(sums, [&](auto batch) {
    if (resumes) batch.fold(stash, weights);
    kStoresSectors ? batch.write_sectors(target, exists, factor)
                   : batch.write(target, exists, factor);
  });
}

KILN_DEVICE void store_tile(const PrefillParams& params, const Tile& tile, int warp,
                            WarpStash& stash, const RowSoftmax* lane_rows, const float* out) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    RowSoftmax softmax = lane_rows[half];
    softmax.denominator += __shfl_xor_sync(kAllLanes, softmax.denominator, 1);
    softmax.denominator += __shfl_xor_sync(kAllLanes, softmax.denominator, 2);
    store_row(params, tile, warp * 16 + lane_index() / 4 + 8 * half, stash[half], softmax,
              out + 2 * half);
  }
}
