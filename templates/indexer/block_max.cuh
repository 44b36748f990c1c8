// A block's score, for each head, is the largest of its keys' dot products. A step is one block.
// Keys are the products' columns, so that maximum is taken in registers.
#pragma once

#include "indexer/load.cuh"
#include "indexer/product.cuh"

// A template only so that it is not compiled for the other kind of score.
template <int kKeys = kStepKeys>
struct BlockMax {
  using Dots = Products<kKeys>;
  static constexpr int kParts = kQueryRows / kProductRows;
  static_assert(kKeys == kColumnKeys);

  Dots dots;

  static KILN_DEVICE Query query_of_row(u32 row) { return {int(row / kHeads), int(row % kHeads)}; }

  KILN_DEVICE void begin(const Params&, const Queries&) {}

  static KILN_DEVICE bool has_part(const Queries& queries, int part) {
    return part * kProductRows < queries.tokens * kHeads;
  }

  KILN_DEVICE void issue(QueryTile queries, int stage, int part) {
    dots.issue(queries, part * kProductRows, Shared::keys(stage));
  }

  KILN_DEVICE void write(const Params& params, const Queries& queries, int first_key, int part) {
    const auto query_of = [&](int half) {
      return query_of_row(part * kProductRows + own_product_row() + 8 * half);
    };
    const auto keys_ahead = [&](int half) {
      return visible_keys(queries.first_position + query_of(half).token, queries.keys) - first_key;
    };
    // Only a query's own block holds keys that it must not see, and a local block has no score.
    if (kLocalBlocks == 0 && keys_ahead(0) < kKeys) {
#pragma unroll
      for (int slot = 0; slot < Dots::kSlots; ++slot) {
        if (Dots::column_of(slot) >= keys_ahead(0)) dots.of(0, slot) = minus_infinity();
        if (Dots::column_of(slot) >= keys_ahead(1)) dots.of(1, slot) = minus_infinity();
      }
    }

    // Even lanes finish the first row, and odd lanes the second.
    const int half = lane_index() % 2;
    const float low = row_max(0);
    const float high = row_max(1);
    const float pair =
        max_or_nan(half ? high : low, __shfl_xor_sync(kAllLanes, half ? low : high, 1));
    const float score = max_or_nan(pair, __shfl_xor_sync(kAllLanes, pair, 2));
    const Query query = query_of(half);
    if (lane_index() % 4 < 2 && query.is_among(queries) && keys_ahead(half) > 0) {
      at<float>(params.scores, queries.first_token + query.token,
                query.head)[u32(first_key) / kKeys] =
          keys_ahead(half) <= kLocalBlocks * kKeys ? -minus_infinity() : score;
    }
  }

 private:
  KILN_DEVICE float row_max(int half) {
    float even = dots.of(half, 0);
    float odd = dots.of(half, 1);
#pragma unroll
    for (int slot = 2; slot < Dots::kSlots; slot += 2) {
      even = max_or_nan(even, dots.of(half, slot));
      odd = max_or_nan(odd, dots.of(half, slot + 1));
    }
    return max_or_nan(even, odd);
  }
};
