// A tile of kTileTokens tokens, of which each warp multiplies 16.
#pragma once

#include "common/memory.cuh"
#include "common/threads.cuh"
#include "common/wgmma.cuh"

constexpr int kPanelSteps = kPanelElements / kMmaDepth;
constexpr int kTokenPanelBytes = kTileTokens * kPanelRowBytes;

KILN_DEVICE int first_warp_row() { return threadIdx.x / 32 * 16 % kTileTokens; }

// The first of the lane's two tokens in the tile. The other is 8 further.
KILN_DEVICE int accumulator_row() { return first_warp_row() + lane_index() / 4; }

// What a lane gives ldmatrix or stmatrix for 16 columns of the warp's rows in a panel.
KILN_DEVICE u32 matrix_offset(int step) {
  return swizzled(first_warp_row() + lane_index() % 16, lane_index() / 16) ^ 32 * step;
}

KILN_DEVICE void load_warp_rows(u32 (&a)[4 * kPanelSteps], u32 panel) {
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step) {
    load_matrices(a + 4 * step, panel + matrix_offset(step));
  }
}
