// A block's equal share of all tiles' steps. Scores need no merging, so a tile may be cut anywhere.
#pragma once

#include "indexer/tile.cuh"

struct Share {
  i64 begin;  // in cost
  i64 end;
  int first_tile;

  // For the whole block. `found` is shared memory.
  KILN_DEVICE Share(const Params& params, int& found) {
    const Plan plan = *params.plan;
    const i64 size = ceil_div<u64>(plan.cost, gridDim.x);
    begin = blockIdx.x * size;
    end = min(begin + size, plan.cost);
    for (int index = threadIdx.x; index < plan.tiles; index += kThreads) {
      const Tile tile = params.tiles[index];
      if (u64(begin - tile.cost_before) < cost_of(tile)) found = index;
    }
    __syncthreads();
    first_tile = found;
  }

  // Calls visit(tile, first_key, end_key) for each tile that has steps in the share.
  template <typename Visit>
  KILN_DEVICE void for_each_tile(const Params& params, Visit visit) const {
    if (begin >= end) return;
    int skipped = begin - params.tiles[first_tile].cost_before;
    i64 left = end - begin + skipped;
#pragma unroll 1
    for (int index = first_tile; left > 0; ++index) {
      const Tile tile = params.tiles[index];
      const int first_step = max(skipped - kOpeningCost, 0);
      const int end_step = int(min(left, i64{cost_of(tile)})) - kOpeningCost;
      left -= cost_of(tile);
      skipped = 0;
      if (first_step < end_step) visit(tile, first_step * kStepKeys, end_step * kStepKeys);
    }
  }
};
