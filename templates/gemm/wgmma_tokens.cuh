// Loads a tile's tokens as wgmma's B operand, kPanels 128-byte panels a step. Rows past the tile's
// end hold stale or foreign data, which reaches only accumulator columns that are never stored.
#pragma once

#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "gemm/tile_walk.cuh"

using TokenTile = PanelTile<kTokenTile>;

// For a whole warp. Unlike a test of the lane, it spares each bulk copy a loop over active lanes.
KILN_DEVICE bool elect_one() {
  u32 elected;
  asm volatile(
      "{\n"
      ".reg .pred chosen;\n"
      "elect.sync _|chosen, 0xffffffff;\n"
      "selp.b32 %0, 1, 0, chosen;\n"
      "}"
      : "=r"(elected));
  return elected != 0;
}

// For the block's first warpgroup, 8 threads to a row, since TMA cannot gather. The caller arrives
// after the copies.
template <int kPanels, int kInputBytes = sizeof(Element)>
struct TokenGather {
  static constexpr int kPasses = ceil_div(kTokenTile, 16);
  static constexpr int kRowBytes = kDepth * kInputBytes;
  static constexpr int kStepBytes = kPanels * kPanelRowBytes;

  int rows_left;
  u32 tokens[kPasses];

  KILN_DEVICE TokenGather(const Grouping& grouping, const Tile& tile)
      : rows_left(tile.rows - first_row()) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = min(first_row() + pass * 16, tile.rows - 1);
      tokens[pass] = grouping.row_tokens[tile.first_row + row];
    }
  }

  KILN_DEVICE void copy(TokenTile stage, const void* x, u32 x_stride_bytes, int step) const {
    const int chunk = threadIdx.x % 8;
    const int offset = step * kStepBytes + chunk * 16;
    const char* column = static_cast<const char*>(x) + offset;
    const u32 target = stage.address + swizzled(first_row(), chunk);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      // Left to itself, the compiler keeps each row's 64-bit offset in the producer's few
      // registers.
      const char* source;
      asm("mad.wide.u32 %0, %1, %2, %3;"
          : "=l"(source)
          : "r"(tokens[pass]), "r"(x_stride_bytes), "l"(column));
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int in_step = panel * kPanelRowBytes;
        const bool inside = kRowBytes % kStepBytes == 0 || offset + in_step < kRowBytes;
        if (pass * 16 < rows_left) {
          copy_chunk_async(target + panel * TokenTile::kPanelBytes + pass * 16 * kPanelRowBytes,
                           source + in_step, inside);
        }
      }
    }
  }

 private:
  static KILN_DEVICE int first_row() { return threadIdx.x / 8; }
};

// For one thread, which arrives on `full`. The map's boxes have kBoxRows rows.
template <int kPanels, int kInputBytes = sizeof(Element)>
KILN_DEVICE void load_contiguous_tokens(TokenTile stage, const TensorMap& x, const Tile& tile,
                                        int step, Barrier full) {
  static_assert(kTokenTile % kBoxRows == 0);
  full.arrive_expecting(ceil_div<u32>(tile.rows, kBoxRows) * kBoxRows * kPanels * kPanelRowBytes);
#pragma unroll 1
  for (int row = 0; row < tile.rows; row += kBoxRows) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      tma_load(stage.row_address(panel, row), x, full, kEvictNormal,
               (step * kPanels + panel) * (kPanelRowBytes / kInputBytes), tile.first_row + row);
    }
  }
}

// A thread must not exit with arrivals still owed.
KILN_DEVICE void finish_copies() {
  commit_copies();
  wait_for_copies<0>();
}
