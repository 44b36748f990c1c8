// The dense wgmma GEMM's producers, a warp each. Blocks that share an operand each fetch half of it
// for both. A stage is empty only when both have released it, so the other's half cannot arrive in
// an earlier phase.
#pragma once

#include "dense_gemm/scales.cuh"
#include "dense_gemm/walk.cuh"
#include "gemm/wgmma_weights.cuh"

// On a stage's `full` barrier: the weights' thread, the tokens', and each lane that copies scales.
constexpr int kProducerArrivals = kFp8 ? 2 + 32 : 2;

// Calls `fill(tile, step, ring)` for each of the block's stages, once it is empty.
template <typename Fill>
KILN_DEVICE void fill_stages(const WgmmaParams& params, Fill fill) {
  StageRing ring = Shared::ring();
  for (Walk walk{params}; !walk.done();) {
    const Tile tile = walk.next();
#pragma unroll 1
    for (int step = 0; step < kBlockSteps; ++step) {
      ring.wait_until_empty();
      fill(tile, first_step() + step, ring);
      ring.advance();
    }
  }
}

// For one thread.
KILN_DEVICE void produce_weights(const WgmmaParams& params) {
  const int half = kSharesWeights ? block_rank() : 0;
  const auto box = [&](const Tile& tile, int step, int panel) {
    return WeightBox{params.weights, 0, tile.first_output + half * (kTileOutputs / 2),
                     step * kStageDepth + panel * kPanelDepth};
  };
  // The kernel ahead may be writing the weights, so only L2 may have them before it ends.
  constexpr int kEarlyPanels = 4;  // 16 delay the first stage by over 1 us
  const Tile first = Walk{params}.next();
#pragma unroll 1
  for (int panel = 0; panel < min(kEarlyPanels, kBlockSteps * kPanels); ++panel) {
    box(first, first_step(), panel).prefetch();
  }
  wait_for_previous_kernel();
  fill_stages(params, [&](const Tile& tile, int step, const StageRing& ring) {
    ring.full().arrive_expecting(Shared::kWeightBytes);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      box(tile, step, panel)
          .load<kSharesWeights>(
              Shared::weights(ring.stage).row_address(panel, half * (kWeightRows / 2)),
              ring.full());
    }
  });
}

KILN_DEVICE void prefetch_residual(const WgmmaParams& params, const Tile& tile) {
  constexpr int kUnits = kElementOutputs == 0 ? 2 : 1;  // the map's, in an output
  if (params.results.residual == nullptr) return;
#pragma unroll
  for (int unit = 0; unit < kTileOutputs * kUnits; unit += kPanelElements) {
    tma_prefetch(params.residual, tile.first_output * kUnits + unit, tile.first_row, 0);
  }
}

// For one thread. Rows past the batch's end arrive as zeros.
KILN_DEVICE void produce_tokens(const WgmmaParams& params) {
  const int row = kSharesTokens ? block_rank() * (params.tile_rows / 2) : 0;
  wait_for_previous_kernel();
  fill_stages(params, [&](const Tile& tile, int step, const StageRing& ring) {
    ring.full().arrive_expecting(params.tile_rows * kPanels * kPanelRowBytes);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const u32 target = Shared::tokens(ring.stage).row_address(panel, row);
      const int k = step * kStageDepth + panel * kPanelDepth;
      if constexpr (kSharesTokens) {
        tma_multicast(0b11, target, params.x, ring.full(), kEvictNormal, k, tile.first_row + row,
                      0);
      } else {
        tma_load(target, params.x, ring.full(), kEvictNormal, k, tile.first_row, 0);
      }
    }
    if (kResidual && step == kBlockSteps - 1) prefetch_residual(params, tile);
  });
}

KILN_DEVICE void produce_scales(const WgmmaParams& params) {
  wait_for_previous_kernel();
  u32 slot = 0;
  fill_stages(params, [&](const Tile& tile, int step, const StageRing& ring) {
    if ((step - first_step()) % kScaleSteps == 0) copy_scales(params, tile, step, slot);
    slot = (slot + 1) % kScaleSlots;
    ring.full().arrive_after_copies();
  });
  // A thread must not exit with arrivals still owed.
  commit_copies();
  wait_for_copies<0>();
}
