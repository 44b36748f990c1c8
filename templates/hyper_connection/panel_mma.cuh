// Products of a warp's 16 tokens with weights in swizzled panels, by wgmma or by mma.sync. Both
// leave the accumulators as common/wgmma.cuh describes.
#pragma once

#include "common/mma.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"

constexpr int kPanelSteps = kPanelElements / kMmaDepth;

// In copies, eight neighbouring threads take one row of a panel.
constexpr int kCopyRows = kThreads / 8;
KILN_DEVICE int copy_row(int pass) { return pass * kCopyRows + threadIdx.x / 8; }
KILN_DEVICE int copy_chunk() { return threadIdx.x % 8; }

KILN_DEVICE int first_warp_row() { return threadIdx.x / 32 * 16 % kTileTokens; }

// The first of the lane's two tokens in the tile. The other is 8 further.
KILN_DEVICE int accumulator_row() { return first_warp_row() + lane_index() / 4; }

// Readies the oldest stage's copies, and all stores, for a product after the next __syncthreads.
// The fence waits for loads into registers too, so issue those after it.
KILN_DEVICE void finish_operands() {
  wait_for_copies<kStages - 2>();
  if constexpr (kWgmma) fence_async_proxy();
}

// `a` holds the A registers of the panel's four steps.
template <int kOutputs>
KILN_DEVICE void multiply_panel_by_mma(float* sums, const u32* a, u32 panel) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int tile = 0; tile < kOutputs / 8; ++tile) {
      u32 b[4];
      load_matrices(b, panel + swizzled(8 * tile + lane_index() % 8, 4 * half + lane_index() / 8));
      mma(sums + 4 * tile, a + 8 * half, b);
      mma(sums + 4 * tile, a + 8 * half + 4, b + 2);
    }
  }
}

template <int kOutputs>
KILN_DEVICE void finish_product(float* sums) {
  if constexpr (kWgmma) {
    wgmma_wait<0>();
    pin<kOutputs / 2>(sums);
  }
}
