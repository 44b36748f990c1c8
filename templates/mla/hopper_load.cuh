// How the Hopper kernel's accumulating warps refill each stage that they have finished with.
// In a gather, each warp takes 8 rows.
#pragma once

#include "mla/hopper_layout.cuh"

constexpr int kWarpRows = kKeys / kAccumulatorWarps;
constexpr int kPassRows = 32 / kRowLanes;
constexpr int kPasses = kWarpRows / kPassRows;
// Without TMA, a warp's lanes look up its rows of an aligned run of this many steps at once.
constexpr u32 kLookUpSteps = kUsesTma ? 1 : 32 / kWarpRows;
static_assert(kUsesTma || !kMulticast);

struct Loader {
  const Params& params;
  const int warp;  // among the accumulators
  u32 number = 0;  // of the segment
  StageRing stages = stage_ring();
  int steps_left = 0;  // 0: a segment's queries come next
  int first_key = 0;
  int entry = 0;           // this lane's look-up for the next step
  bool unwidened = false;  // the stage before the current one

  // Past the block's last step, it loads nothing.
  KILN_DEVICE void load_next() {
    const bool keys = steps_left > 0;
    if (keys) {
      load_keys();
      first_key += kKeys;
      if (--steps_left == 0) ++number;
    } else {
      steps_left = await_segment(number);
      first_key = segment().first_key;
      if (steps_left > 0) load_queries();
    }
    if (steps_left > 0 && (!keys || step_in_run() == 0)) look_up();
    if constexpr (kFp8) {
      // A step is widened while the next one's copies fly.
      commit_copies();
      if (unwidened) widen_keys();
      unwidened = keys;
    }
    stages.advance();
  }

 private:
  KILN_DEVICE const Segment& segment() const { return segment_at(number); }
  KILN_DEVICE bool by_tma() const { return kUsesTma && first_key + kKeys <= segment().kv_len; }
  KILN_DEVICE int step_in_run() const { return u32(first_key) / kKeys % kLookUpSteps; }
  KILN_DEVICE u64 policy() const { return params.evict_first ? kEvictFirst : kEvictNormal; }

  KILN_DEVICE RowLane own_row(int pass, int lane) const {
    return {warp * kWarpRows + pass * kPassRows + lane / kRowLanes, lane % kRowLanes};
  }

  template <typename Action>
  KILN_DEVICE void for_own_rows(Action act) const {
    const int lane = fresh_lane();
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) act(own_row(pass, lane));
  }

  // A lane looks up a box of the step, or one of its warp's rows.
  KILN_DEVICE void look_up() {
    const int lane = fresh_lane();
    const int row = by_tma() ? lane * kBoxKeys % kKeys : warp * kWarpRows + lane % kWarpRows;
    const int step = lane / kWarpRows % kLookUpSteps - step_in_run();
    entry = entry_of_key(params, segment(), first_key + step * kKeys + row);
  }

  // Publishes `listed`, which an arrival after copies does not.
  KILN_DEVICE void arrive_for_warp() const {
    if (kSparse && fresh_lane() == 0) stages.full().arrive();
  }

  KILN_DEVICE void load_queries() const {
    stages.wait_until_empty();
    const Tile tile = tile_of(stages.stage);
    for_own_rows([&](RowLane at) {
      const bool exists = at.row < segment().rows;
      const u32 row = segment().first_row + at.row;
      copy_panels<kRopePanel>(tile.address, at, query_row(params.q_latent, row), exists);
      copy_panels<1>(tile.row_address(kRopePanel, 0), at, query_row(params.q_rope, row), exists);
    });
    arrive_for_warp();
    stages.full().arrive_after_copies();
  }

  KILN_DEVICE void load_keys() const {
    stages.wait_until_empty();
    if (by_tma()) {
      load_boxes();
    } else {
      gather_keys();
    }
  }

  // The copies go last and together, since all else that uses shared memory queues behind them.
  KILN_DEVICE void gather_keys() const {
    const int lane = fresh_lane();
    const int first_lane = step_in_run() * kWarpRows;
    int entries[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      entries[pass] =
          __shfl_sync(kAllLanes, entry, first_lane + pass * kPassRows + lane / kRowLanes);
    }
    if constexpr (kSparse) {
      const u32 listed = __ballot_sync(kAllLanes, in_cache(params, entry, first_key)) >> first_lane;
      if (lane == 0) {
        reinterpret_cast<unsigned char*>(&shared().listed[stages.stage])[warp] = listed;
      }
    }
    arrive_for_warp();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_key(params, tile_of(stages.stage).address, own_row(pass, lane), entries[pass],
               first_key);
    }
    if constexpr (!kFp8) stages.full().arrive_after_copies();
  }

  KILN_DEVICE void widen_keys() const {
    const StageRing landed{stages.barriers, stage_before(stages)};
    wait_for_copies<1>();
    for_own_rows([&](RowLane at) { widen_key(tile_of(landed.stage).address, at); });
    fence_async_proxy();
    landed.full().arrive();
  }

  // The cluster's warps deal out the panels, and a warp's lanes a panel's boxes.
  template <typename Action>
  KILN_DEVICE void for_own_boxes(Action act) const {
    const int row = fresh_lane() * kBoxKeys;
    if (row < kKeys) {
#pragma unroll 1
      for (int panel = warp * kClusterBlocks + blockIdx.x % kClusterBlocks; panel <= kRopePanel;
           panel += kAccumulatorWarps * kClusterBlocks) {
        act(tile_of(stages.stage).row_address(panel, row),
            panel < kRopePanel ? params.latent_map : params.rope_map,
            panel % kRopePanel * kPanelElements, u32(first_key + row) % kPageKeys);
      }
    }
    __syncwarp();
  }

  KILN_DEVICE void load_boxes() const {
    if (warp == 0 && fresh_lane() == 0) {
      stages.full().arrive_expecting(kTileBytes);
    } else {
      stages.full().arrive();
    }
    for_own_boxes([&](u32 target, const TensorMap& map, int column, int slot) {
      if constexpr (kMulticast) {
        tma_multicast(0b11, target, map, stages.full(), policy(), column, slot, entry);
      } else {
        tma_load(target, map, stages.full(), policy(), column, slot, entry);
      }
    });
  }
};
