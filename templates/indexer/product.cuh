// A warpgroup's dot products of 64 rows of one tile with all rows of another. Either kind of tensor
// core instruction leaves them in wgmma's layout.
#pragma once

#include "common/mma.cuh"
#include "indexer/layout.cuh"

constexpr int kProductRows = 64;
constexpr int kDimSteps = kRowBytes / 32;

KILN_DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// The row of a thread's first products. Its others are 8 rows on.
KILN_DEVICE int own_product_row() { return threadIdx.x / 32 % 4 * 16 + lane_index() / 4; }

// 32 bytes of each row. FP8 widens into two steps, whose order of dimensions both sides share.
KILN_DEVICE void multiply_fragments(float* sums, const u32* a, const u32* b) {
  if constexpr (kFp8) {
    u32 even[6], odd[6];
#pragma unroll
    for (int i = 0; i < 6; ++i) {
      const WidenedBytes wide = widen<kE4m3>(i < 4 ? a[i] : b[i - 4]);
      even[i] = wide.even;
      odd[i] = wide.odd;
    }
    mma(sums, even, even + 4);
    mma(sums, odd, odd + 4);
  } else {
    mma(sums, a, b);
  }
}

template <int kColumns>
struct Products {
  float values[kColumns / 2];

  template <int kRows>
  KILN_DEVICE void issue(PanelTile<kRows> a, int first_row, PanelTile<kColumns> b) {
    if constexpr (kWgmma) {
      pin<kColumns / 2>(values);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kDimSteps; ++step) {
        Wgmma<kColumns, false, false>::run(values, a.along_rows(step, first_row),
                                           b.along_rows(step), step > 0);
      }
      wgmma_commit();
    } else {
      multiply_by_warp(a, first_row + threadIdx.x / 32 % 4 * 16, b);
    }
  }

  KILN_DEVICE void finish() {
    if constexpr (kWgmma) {
      wgmma_wait<0>();
      pin<kColumns / 2>(values);
    }
  }

  // A thread has two rows, and these columns of each.
  static constexpr int kSlots = kColumns / 4;
  static KILN_DEVICE int column_of(int slot) {
    return slot / 2 * 8 + lane_index() % 4 * 2 + slot % 2;
  }
  KILN_DEVICE float& of(int half, int slot) { return values[slot / 2 * 4 + half * 2 + slot % 2]; }

 private:
  template <int kRows>
  KILN_DEVICE void multiply_by_warp(PanelTile<kRows> a, int first_row, PanelTile<kColumns> b) {
    const int lane = lane_index();
#pragma unroll
    for (float& value : values) value = 0;
#pragma unroll
    for (int step = 0; step < kDimSteps; ++step) {
      const int chunk = step % 4 * 2;
      u32 left[4];
      load_matrices(left,
                    a.row_address(step / 4, first_row) + swizzled(lane % 16, chunk + lane / 16));
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        u32 right[4];
        load_matrices(right, b.row_address(step / 4, column) +
                                 swizzled(lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
        multiply_fragments(values + column / 2, left, right);
        multiply_fragments(values + column / 2 + 4, left, right + 2);
      }
    }
  }
};
