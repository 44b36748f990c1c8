// A block's equal share of all tiles' steps. Scores need no merging, so a tile may be cut anywhere.
#pragma once

#include "indexer/layout.cuh"

struct Share {
  i64 begin;  // in cost
  i64 end;
  int first_tile;

  // For the whole block.
  KILN_DEVICE explicit Share(const Params& params) {
    if (plans_itself(params)) {
      // The first warp is busy with the barriers.
      if (threadIdx.x / 32 == 1) make_plan(params);
      __syncthreads();
      cut_from(Shared::start().plan_cost);
    } else {
      const Plan plan = *params.plan;
      cut_from(plan.cost);
      for (int index = threadIdx.x; index < plan.tiles; index += kThreads) {
        note_if_first(params.tiles[index], index);
      }
      __syncthreads();
    }
    first_tile = Shared::start().tile;
  }

  // Calls visit(tile, first_key, end_key) for each tile that has steps in the share.
  template <typename Visit>
  KILN_DEVICE void for_each_tile(const Params& params, Visit visit) const {
    if (begin >= end) return;
    int skipped = begin - tile_at(params, first_tile).cost_before;
    i64 left = end - begin + skipped;
#pragma unroll 1
    for (int index = first_tile; left > 0; ++index) {
      const Tile tile = tile_at(params, index);
      const int first_step = max(skipped - kOpeningCost, 0);
      const int end_step = int(min(left, i64{cost_of(tile)})) - kOpeningCost;
      left -= cost_of(tile);
      skipped = 0;
      if (first_step < end_step) visit(tile, first_step * kStepKeys, end_step * kStepKeys);
    }
  }

 private:
  static KILN_DEVICE bool plans_itself(const Params& params) {
    return kPlannedTokens > 0 && params.plan == nullptr;
  }

  static KILN_DEVICE Tile tile_at(const Params& params, int index) {
    return (plans_itself(params) ? Shared::own_tiles() : params.tiles)[index];
  }

  KILN_DEVICE void cut_from(i64 plan_cost) {
    const i64 size = ceil_div<u64>(plan_cost, gridDim.x);
    begin = blockIdx.x * size;
    end = min(begin + size, plan_cost);
  }

  KILN_DEVICE void note_if_first(const Tile& tile, int index) const {
    if (u64(begin - tile.cost_before) < cost_of(tile)) Shared::start().tile = index;
  }

  // The plan kernel's work, for one warp with a lane for each token. So few tiles' costs fit 32
  // bits.
  KILN_DEVICE void make_plan(const Params& params) {
    const int token = lane_index();
    if (token < params.batch.requests) prefetch_to_l1(params.kv_lens + token);
    Tile tile = token < params.tokens ? plan_token(params, token, blockIdx.x == 0) : Tile{};
    const u32 cost = tile.keys > 0 ? cost_of(tile) : 0;
    const u32 plan_cost = __reduce_add_sync(kAllLanes, cost);
    const int index = __popc(__ballot_sync(kAllLanes, cost > 0) & (1u << token) - 1);
    tile.cost_before = warp_inclusive_sum(cost) - cost;
    cut_from(plan_cost);
    if (token == 0) Shared::start().plan_cost = plan_cost;
    if (cost == 0) return;
    Shared::own_tiles()[index] = tile;
    note_if_first(tile, index);
  }
};
