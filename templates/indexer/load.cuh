// Copies of queries and keys. They go row by row, so pages may have any size.
#pragma once

#include "indexer/layout.cuh"
#include "indexer/tile.cuh"

// For kRowLanes neighbouring lanes. A row that is not valid becomes zeros.
template <typename Target, bool kOnce>
KILN_DEVICE void copy_row(u32 own_chunk, const char* source, bool valid) {
  const int lane = threadIdx.x % kRowLanes;
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    if (kRowChunks % kRowLanes != 0 && panel * kRowLanes + lane >= kRowChunks) continue;
    copy_chunk_async<kOnce>(own_chunk + panel * Target::kPanelBytes,
                            source + panel * kPanelRowBytes + lane * 16, valid);
  }
}

// For the producing warpgroup. Each warp takes a quarter of a step, and each lane looks up one key.
// A warp's passes are 8 rows apart, so that they share their swizzle.
KILN_DEVICE void load_keys(const Params& params, const Tile& tile, int first_key, int end_key,
                           KeyRing& ring) {
  constexpr int kWarpKeys = kStepKeys / 4;
  static_assert(kWarpKeys <= 32);
  const int first_row = threadIdx.x / 64 * (kStepKeys / 2) + threadIdx.x / 32 % 2 * 4;
  const int own_row = first_row + lane_index() % kWarpKeys / 4 * 8 + lane_index() % 4;
  const int pass_row = lane_index() / kRowLanes;
  const u32 first_chunk = swizzled(first_row + pass_row, lane_index() % kRowLanes);
  const auto page_of = [&](u32 key) {
    return key < tile.keys ? page_id(params.batch, tile.request, key / kPageSize) : -1;
  };

  int next_page = page_of(first_key + own_row);
#pragma unroll 1
  for (u32 key = first_key; key < end_key; key += kStepKeys) {
    const int page = next_page;
    // This goes out ahead of the copies, or it would return only after them.
    next_page = page_of(key + kStepKeys + own_row);
    const bool exists = u32(page) < u32(params.pages);
    const int offset = (key + own_row) % kPageSize;
    const u64 own_source = reinterpret_cast<u64>(at<char>(params.k, page, offset));
    const u32 existing = __ballot_sync(kAllLanes, exists) >> pass_row;

    ring.wait_until_empty();
#pragma unroll 4
    for (int pass = 0; pass < kWarpKeys / 4; ++pass) {
      const u64 source = __shfl_sync(kAllLanes, own_source, 4 * pass + pass_row);
      copy_row<KeyTile, kReadOnce>(Shared::keys(ring.stage).row_address(0, 8 * pass) + first_chunk,
                                   reinterpret_cast<const char*>(source), existing & 1 << 4 * pass);
    }
    if (kFp8 && lane_index() < kWarpKeys) {
      copy_word_async(shared_address(Shared::scales(ring.stage) + own_row),
                      at<float>(params.k_scale, page, offset), exists);
    }
    ring.full().arrive_after_copies();
    ring.advance();
  }
}

// The tokens of a tile that one consumer takes.
struct Queries {
  int first_token;
  int tokens;  // 0 or fewer if it has none
  int first_position;
  int keys;  // of the tile
};

// The token, among a consumer's, and the head that a row of its queries holds.
struct Query {
  int token;
  int head;

  KILN_DEVICE bool is_among(const Queries& queries) const {
    return token < queries.tokens && head < kHeads;
  }
};

// For a consuming warpgroup. It does not wait for the copies.
template <typename Scorer>
KILN_DEVICE void copy_queries(const Params& params, const Queries& queries, QueryTile target) {
#pragma unroll 1
  for (int row = threadIdx.x % kGroupThreads / kRowLanes; row < kQueryRows;
       row += kGroupThreads / kRowLanes) {
    const Query query = Scorer::query_of_row(row);
    copy_row<QueryTile, false>(target.address + swizzled(row, threadIdx.x % kRowLanes),
                               at<char>(params.q, queries.first_token + query.token, query.head),
                               query.is_among(queries));
  }
}
