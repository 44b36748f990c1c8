// Products of a warp's 16 tokens with weights in swizzled panels, by mma.sync. They leave the
// accumulators as common/wgmma.cuh describes.
#pragma once

#include "common/memory.cuh"
#include "common/mma.cuh"
#include "common/threads.cuh"
#include "common/wgmma.cuh"

// In copies, eight neighbouring threads take one row of a panel.
constexpr int kCopyRows = kThreads / 8;
KILN_DEVICE int copy_row(int pass) { return pass * kCopyRows + threadIdx.x / 8; }
KILN_DEVICE int copy_chunk() { return threadIdx.x % 8; }

// `a` holds the A registers of the panel's four steps.
template <int kOutputs>
KILN_DEVICE void multiply_panel(float* sums, const u32* a, u32 panel) {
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
