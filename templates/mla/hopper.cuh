// MLA on wgmma, for 64 query rows a block. The grid is persistent.
//
// One warpgroup scores, and two accumulate 256 output columns each. The scorers keep Q in
// registers, which leaves shared memory to three stages of keys and halves what Q K' reads from it.
// They hand over a step's probabilities only once the next step's Q K' is under way, so that P V
// fills the tensor cores during that step's softmax. No registers are left for a loading warpgroup:
// the accumulators load while they would wait.
#pragma once

#include "mla/accumulator.cuh"
#include "mla/head_start.cuh"
#include "mla/hopper_load.cuh"
#include "mla/hopper_score.cuh"

// The block starts with 168 registers a thread and cannot end up with more: asking would hang.
constexpr int kScorerRegisters = 184;
constexpr int kAccumulatorRegisters = 160;
static_assert(kScorerRegisters + 2 * kAccumulatorRegisters == 3 * 168);

constexpr int kGroupColumns = kValueDim / 2;

// Then a segment's result is written while all three stages of the next one load.
constexpr bool kRefillsFirst = kSparse;

KILN_DEVICE void multiply_values(Accumulator<kGroupColumns>& out, int stage, int first_column) {
  const Tile tile = tile_of(stage);
  const Tile probabilities{uniform(tile.row_address(kProbabilityPanel, 0))};
  const Tile values{uniform(tile.row_address(first_column / kPanelElements, 0))};
  pin<kGroupColumns / 2>(out.sums);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kKeys / kMmaDepth; ++step) {
    Wgmma<kGroupColumns, false, true>::run(out.sums, probabilities.along_rows(step),
                                           values.across_rows(step), true);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin<kGroupColumns / 2>(out.sums);
}

// `warp` counts through both warpgroups.
KILN_DEVICE void accumulate_segments(const Params& params, int warp) {
  const int first_row = warp % kGroupWarps * 16;
  const int first_column = warp / kGroupWarps * kGroupColumns;
  StageRing stages = stage_ring();
  Loader loader{params, warp};
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) loader.load_next();

  for (u32 number = 0;; ++number) {
    const int steps = await_segment(number);
    if (steps == 0) break;
    Accumulator<kGroupColumns> out;
    out.clear();
    // Step -1 only refills the stage of the queries, and step `steps` that of the next segment's.
    const int begin = kRefillsFirst && number > 0 ? 0 : -1;
    const int end = kRefillsFirst && await_segment(number + 1) > 0 ? steps + 1 : steps;
#pragma unroll 1
    for (int step = begin; step < end; ++step) {
      scored(stages.stage).wait(stages.parity);
      if (step >= 0 && step < steps) {
        out.rescale(shared().rescale[stages.stage] + first_row);
        multiply_values(out, stages.stage, first_column);
      }
      release_stage<kClusterBlocks>(stages);
      loader.load_next();
    }
    if (kUnrotateOut && first_column > 0) {
      out.unrotate(shared().queries.angles[number % 2][fresh_lane()]);
    }
    out.finish(params, segment_at(number), shared().totals, first_row, first_column);
    __syncwarp();
    if (lane_index() == 0) written().arrive();
  }
  // A block must outlive its peer's arrivals on its barriers.
  for (int stage = 0; kMulticast && stage < kStages; ++stage) {
    stages.wait_until_empty();
    stages.advance();
  }
}

KILN_DEVICE void attend(const Params& params) {
  if (threadIdx.x == 0) init_barriers();
  prefetch_cache_maps(params);
  publish_barriers();
  // The peer's barriers are not needed before the first load.
  if constexpr (kMulticast) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  wait_for_previous_kernel();
  take_head_start(params);
  start_schedule(params, shared().schedule, shared().scratch);
  if constexpr (kMulticast) asm volatile("barrier.cluster.wait;" ::: "memory");

  const int warp = warp_index();
  if (warp < kGroupWarps) {
    take_registers_up_to<kScorerRegisters>();
    Scorer scorer{params, warp};
    scorer.run();
  } else {
    give_registers_down_to<kAccumulatorRegisters>();
    accumulate_segments(params, warp - kGroupWarps);
  }
}
