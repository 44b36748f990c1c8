// A key's score is the weighted sum, over heads, of its dot products' positive parts. Keys are the
// products' rows, so a token's heads lie in one thread's registers, or in those of four neighbours.
// The order of that sum does not depend on the tile.
#pragma once

#include "indexer/load.cuh"
#include "indexer/product.cuh"

// A template only so that it is not compiled for the other kind of score.
template <int kRows = kQueryRows>
struct HeadSum {
  using Dots = Products<kRows>;
  static constexpr int kParts = kStepKeys / kProductRows;
  static constexpr bool kSpread = kPaddedHeads > 8;  // over four lanes
  static constexpr int kTokenSlots = kSpread ? kPaddedHeads / 4 : kPaddedHeads;
  static_assert(Dots::kSlots % kTokenSlots == 0);

  Dots dots;
  float weights[Dots::kSlots];
  float scales[2];

  static KILN_DEVICE Query query_of_row(u32 row) {
    if constexpr (kSpread) return {int(row / kPaddedHeads), int(row % kPaddedHeads)};
    const u32 slot = row / 8 * 2 + row % 2;
    return {int(slot / kPaddedHeads * 4 + row % 8 / 2), int(slot % kPaddedHeads)};
  }

  KILN_DEVICE void begin(const Params& params, const Queries& queries) {
#pragma unroll
    for (int slot = 0; slot < Dots::kSlots; ++slot) {
      const int local = slot / kTokenSlots;
      const Query query = kSpread ? Query{local, Dots::column_of(slot % kTokenSlots)}
                                  : Query{4 * local + lane_index() % 4, slot % kTokenSlots};
      const bool given = params.weights.data != nullptr && query.is_among(queries);
      weights[slot] =
          given ? *at<float>(params.weights, queries.first_token + query.token, query.head) : 1.0f;
    }
  }

  static KILN_DEVICE bool has_part(const Queries& queries, int) { return queries.tokens > 0; }

  KILN_DEVICE void issue(QueryTile queries, int stage, int part) {
    dots.issue(Shared::keys(stage), part * kProductRows, queries);
    const float* own = Shared::scales(stage) + part * kProductRows + own_product_row();
    scales[0] = kFp8 ? own[kSpread ? lane_index() % 2 * 8 : 0] : 1.0f;
    scales[1] = kFp8 && !kSpread ? own[8] : 1.0f;
  }

  KILN_DEVICE void write(const Params& params, const Queries& queries, int first_key, int part) {
    const int quad_lane = lane_index() % 4;
    const bool odd = quad_lane % 2 != 0;
    const int key = first_key + part * kProductRows + own_product_row() + (kSpread && odd ? 8 : 0);
    const int own_token = kSpread ? 0 : quad_lane;
    const auto first_seer = [&](int of_key) {
      return of_key < queries.keys ? (of_key + 1) * kKeyTokens - 1 - queries.first_position
                                   : kTileTokens;
    };
    const int first_seers[2] = {first_seer(key), first_seer(key + 8)};
    char* row = at<char>(params.scores, queries.first_token + own_token, 0) + i64{key} * 4;

#pragma unroll
    for (int local = 0; local < Dots::kSlots / kTokenSlots; ++local) {
      const int token = kSpread ? local : 4 * local + own_token;
      const auto store = [&](int half, float sum, bool wanted) {
        const u32 seers = max(queries.tokens - first_seers[half], 0);
        store_score_if(wanted && u32(token - first_seers[half]) < seers, row + half * 8 * 4,
                       sum * scales[half]);
      };
      const float low = weighted_sum(0, local);
      const float high = weighted_sum(1, local);
      if constexpr (kSpread) {
        // Even lanes finish the first row, and odd lanes the second.
        const float pair = (odd ? high : low) + __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
        store(0, pair + __shfl_xor_sync(kAllLanes, pair, 2), quad_lane < 2);
      } else {
        store(0, low, true);
        store(1, high, true);
      }
      row += (kSpread ? 1 : 4) * params.scores.outer_stride;
    }
  }

 private:
  KILN_DEVICE float weighted_sum(int half, int local) {
    float sum = 0;
#pragma unroll
    for (int slot = local * kTokenSlots; slot < (local + 1) * kTokenSlots; ++slot) {
      sum = fmaf(weights[slot], max_or_nan(dots.of(half, slot), 0.0f), sum);
    }
    return sum;
  }

  // Where other tiles will read the same keys, scores must not push those out of L2.
  static KILN_DEVICE void store_score_if(bool condition, void* target, float score) {
    asm volatile(
        "{\n"
        ".reg .pred wanted;\n"
        "setp.ne.b32 wanted, %0, 0;\n"
        "@wanted st.global.L2::cache_hint.f32 [%1], %2, %3;\n"
        "}" ::"r"(int{condition}),
        "l"(target), "f"(score), "l"(kReadOnce ? kEvictNormal : kEvictFirst));
  }
};
