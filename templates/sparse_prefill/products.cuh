// A warp's two products for 16 rows, whose left operands are in registers. With kWgmma, the four
// warps of a warpgroup must come together.
#pragma once

#include "common/memory.cuh"
#include "common/mma.cuh"
#include "common/threads.cuh"
#include "common/wgmma.cuh"

using KvTile = PanelTile<kSparseBlock>;

// The right operand is K, whose rows are the result's columns, or V, whose rows are summed over.
template <bool kOverKeys>
KILN_DEVICE void multiply(float* result, u32* left, KvTile right) {
  constexpr int kColumns = kOverKeys ? kHeadDim : kSparseBlock;
  constexpr int kSteps = (kOverKeys ? kSparseBlock : kHeadDim) / kMmaDepth;
  if constexpr (kWgmma) {
    pin<4 * kSteps>(left);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Wgmma<kColumns, true, kOverKeys>::run(
          result, left + 4 * step, kOverKeys ? right.across_rows(step) : right.along_rows(step),
          step > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin<kColumns / 2>(result);
  } else {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) result[i] = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int part = 0; part < kColumns / 16; ++part) {
        u32 fragments[4];
        if constexpr (kOverKeys) {
          load_matrices_transposed(fragments, right.row_address(part / 4, 16 * step) +
                                                  swizzled(lane % 16, part % 4 * 2 + lane / 16));
        } else {
          load_matrices(fragments,
                        right.row_address(step / 4, 16 * part) +
                            swizzled(lane / 16 * 8 + lane % 8, step % 4 * 2 + lane / 8 % 2));
        }
        mma(result + 8 * part, left + 4 * step, fragments);
        mma(result + 8 * part + 4, left + 4 * step, fragments + 2);
      }
    }
  }
}
