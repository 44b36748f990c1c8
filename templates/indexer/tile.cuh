// What a tile sees and what it costs, on which the plan and scoring kernels must agree.
#pragma once

#include "common/paged_batch.cuh"
#include "common/threads.cuh"
#include "indexer/params.h"

using namespace kiln::indexer;

// Costs count steps. Loading a tile's queries takes about as long as this many.
constexpr int kOpeningCost = 2;

KILN_DEVICE int steps_of(const Tile& tile) { return ceil_div<u32>(tile.keys, kStepKeys); }
KILN_DEVICE int cost_of(const Tile& tile) { return kOpeningCost + steps_of(tile); }

// A key is visible once all of its tokens are.
KILN_DEVICE int visible_keys(int position, int limit) {
  return min(int(u32(max(position + 1, 0)) / kKeyTokens), limit);
}

template <typename T>
KILN_DEVICE T* at(const Array& array, int outer, int inner) {
  return reinterpret_cast<T*>(array.data + outer * array.outer_stride + inner * array.inner_stride);
}

// Returns the tile that starts at the token, which has no keys if there is none. With `writes`, it
// also writes the token's count of columns, and its open block.
KILN_DEVICE Tile plan_token(const Params& params, int token, bool writes) {
  const int request = request_of_token(params.batch, token);
  if (request == kNoRequest) {
    if (writes) params.lens[token] = 0;
    return {};
  }
  const int q_begin = max(params.batch.q_starts[request], 0);
  const int q_end = min(params.batch.q_starts[request + 1], params.tokens);
  const int position = max(params.kv_lens[request], 0) - (q_end - token);

  int columns = ceil_div<u32>(visible_keys(position, params.max_keys), kColumnKeys);
  if (kOpenBlock && position >= 0 && position / kKeyTokens <= columns && columns < params.columns) {
    if (writes) at<float>(params.scores, token, 0)[columns] = -minus_infinity();
    ++columns;
  }
  if (writes) params.lens[token] = columns;

  if (u32(token - q_begin) % kTileTokens != 0) return {};
  const int tokens = min(q_end - token, kTileTokens);
  return {.request = request,
          .first_token = token,
          .tokens = tokens,
          .first_position = position,
          .keys = visible_keys(position + tokens - 1, params.max_keys)};
}
