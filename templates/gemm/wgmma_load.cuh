// The wgmma GEMM's producers. Each starts on the weights before it waits for the kernel ahead,
// which writes only the tokens.
#pragma once

#include "gemm/wgmma_scales.cuh"
#include "gemm/wgmma_weights.cuh"

// On a stage's `full` barrier: the weights' thread, and every gathering thread or the tokens' one.
constexpr int kProducerArrivals = 1 + (kGathers ? 128 : 1);
constexpr int kScaleWarp = 1;

// A box of one step's weights, which is 1 / kSharingBlocks of the tile.
template <bool kToBothBlocks>
KILN_DEVICE void load_weight_box(const TensorMap& map, const Tile& tile, int step, int box,
                                 const StageRing& ring) {
  const int output = tile.first_output + box * (kTileSlabs * kSlabOutputs / kSharingBlocks);
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    const u32 target =
        Shared::weights(ring.stage).row_address(panel, box * (kWeightRows / kSharingBlocks));
    const int k = step * kStageDepth + panel * kPanelDepth;
    WeightBox{map, tile.expert, output, k}.load<kToBothBlocks>(target, ring.full());
  }
}

// For one thread. Blocks that share weights each fetch half for both. A stage is empty only when
// both blocks have released it, so the other's half cannot arrive in an earlier phase.
KILN_DEVICE void load_weights(const WgmmaParams& params, const Tile& tile, int step,
                              const StageRing& ring) {
  ring.full().arrive_expecting(Shared::kWeightBytes);
  if (kMulticast && tile.shares_weights) {
    load_weight_box<kMulticast>(params.weights, tile, step, blockIdx.x % 2, ring);
  } else {
#pragma unroll
    for (int box = 0; box < kSharingBlocks; ++box) {
      load_weight_box<false>(params.weights, tile, step, box, ring);
    }
  }
}

// For one warp, all of whose lanes arrive.
KILN_DEVICE void load_scales(const WgmmaParams& params, const Tile& tile, ScaleRing& ring) {
  ring.wait_until_empty();
  TileScales(ring).copy(params, tile);
  ring.full().arrive_after_copies();
  ring.advance();
}

// The whole warpgroup gathers; its first thread also loads the weights, and one warp the scales.
KILN_DEVICE void produce_gathered(const WgmmaParams& params, Walk walk, int warp) {
  int early_steps = kSteps < kStages ? kSteps : kStages;
  if (threadIdx.x == 0 && !walk.done()) {
    const Tile tile = walk.current();
    StageRing ring = Shared::ring();
#pragma unroll 1
    for (; ring.stage < early_steps; ++ring.stage) load_weights(params, tile, ring.stage, ring);
  }
  join_kernel_chain();

  StageRing ring = Shared::ring();
  ScaleRing scale_ring = Shared::scale_ring();
  for (; !walk.done(); early_steps = 0) {
    const Tile tile = walk.next();
    const TokenGather<kPanels, kOperandBytes> gather(params.grouping, tile);
    if (kHasScales && warp == kScaleWarp) load_scales(params, tile, scale_ring);
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      ring.wait_until_empty();
      if (warp == 0 && step >= early_steps && elect_one()) load_weights(params, tile, step, ring);
      gather.copy(Shared::tokens(ring.stage), params.gathered_x, params.x_stride_bytes, step);
      ring.full().arrive_after_copies();
      ring.advance();
    }
  }
  finish_copies();
}

// Contiguous input: one thread streams the weights, and one warp the scales and the tokens.
KILN_DEVICE void produce_weights(const WgmmaParams& params, Walk walk) {
  for (StageRing ring = Shared::ring(); !walk.done();) {
    const Tile tile = walk.next();
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      ring.wait_until_empty();
      load_weights(params, tile, step, ring);
      ring.advance();
    }
  }
}

KILN_DEVICE void produce_contiguous_tokens(const WgmmaParams& params, Walk walk) {
  join_kernel_chain();
  StageRing ring = Shared::ring();
  ScaleRing scale_ring = Shared::scale_ring();
  while (!walk.done()) {
    const Tile tile = walk.next();
    if constexpr (kHasScales) load_scales(params, tile, scale_ring);
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      ring.wait_until_empty();
      // No lane may lag a whole phase behind the one that fills the stage.
      __syncwarp();
      if (elect_one()) {
        load_contiguous_tokens<kPanels, kOperandBytes>(
            Shared::tokens(ring.stage), params.contiguous_x, tile, step, ring.full());
      }
      ring.advance();
    }
  }
  finish_copies();
}
