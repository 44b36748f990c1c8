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
