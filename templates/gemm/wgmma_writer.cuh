// A shallow projection spends as long writing its output as on its products. With kWriterWarps, a
// consumer warpgroup leaves its whole tile in shared memory and starts on the next, while a spare
// producer warp copies the rows out.
#pragma once

#include "gemm/wgmma_layout.cuh"

// The rows are swizzled, since padding would cost a stage.
constexpr int kWriterRowBytes = Store::kWidth * sizeof(Element);
static_assert(!kWriterWarps || (!kGathers && !kGated));

template <typename Factors>
KILN_DEVICE void hand_to_writer(const Store& output, const float (&sums)[kSlabs][kTokenTile / 2],
                                Factors factors, const Epilogue& epilogue, const Tile& tile,
                                WriterRing& ring) {
  const u32 chunk = output.buffers + (Store::own_staged_chunk() ^ lane_index() % 8) * 16;
  ring.wait_until_empty();
#pragma unroll
  for (int first = 0; first < kTokenTile; first += kStagingRows) {
    if (first >= tile.rows) break;
    output.stage<kWriterRowBytes>(sums, factors, epilogue, first, chunk + first * kWriterRowBytes);
  }
  __syncwarp();
  if (lane_index() == 0) ring.full().arrive();
  ring.advance();
}

// For one warp, which serves one warpgroup. The consumers have waited for the kernel ahead.
KILN_DEVICE void write_tiles(const WgmmaParams& params, Walk walk, int warpgroup) {
  constexpr int kChunksPerRow = kWriterRowBytes / 16;
  constexpr int kRowsPerPass = 32 / kChunksPerRow;
  constexpr int kPasses = 8 / kRowsPerPass;
  const int own_row = lane_index() / kChunksPerRow;
  const int own_chunk = lane_index() % kChunksPerRow;
  WriterRing ring = Shared::writer_ring(warpgroup);
  for (Destination to{params}; to.has_more(walk);) {
    const Tile tile = walk.next();
    const int output = tile.first_output + warpgroup * Store::kWidth + own_chunk * 8;
    Element* target = to.origin() + (tile.first_row + own_row) * params.out_stride + output;
    const int rows_left = output < kOutputs ? tile.rows - own_row : 0;
    ring.wait_until_full();
#pragma unroll 1
    for (int first = 0; first < tile.rows; first += 8) {
      const u32 rows = Shared::staging(warpgroup) + first * kWriterRowBytes;
      uint4 chunks[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = own_row + pass * kRowsPerPass;
        chunks[pass] = load_shared(rows + row * kWriterRowBytes + (own_chunk ^ row) * 16);
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        store_chunk_if(first + pass * kRowsPerPass < rows_left, target, chunks[pass]);
        target += kRowsPerPass * params.out_stride;
      }
    }
    __syncwarp();
    ring.release();
  }
}
