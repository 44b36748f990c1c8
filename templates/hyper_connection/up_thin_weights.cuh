// A warp's 16 rows of the thin up projection's weight. Those of lane 4g + q are of `column` and the
// next, in `stream`.
#pragma once

#include "hyper_connection/thin.cuh"
#include "residual/bulk_copy.cuh"

constexpr int kPieces = kRank / kPieceColumns;

template <bool kInSharedMemory>
class Weights {
 public:
  KILN_DEVICE Weights(const ElementRows& weight, int stream, int column) {
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) {
      const Element* row = weight.at(stream * kHidden + column + i % 2);
      pieces_[i / 2][i % 2] = stream_chunk_if(
          column < kHidden, row + i / 2 * kPieceColumns + lane_index() % 4 * kChunkElements);
    }
  }

  KILN_DEVICE void wait() const {}

  KILN_DEVICE void multiply(float* sums, int piece, uint4 token) const {
    multiply_piece(sums, pieces_[piece], token);
  }

 private:
  uint4 pieces_[kPieces][2];
};

template <>
class Weights<true> {
 public:
  KILN_DEVICE Weights(const ElementRows& weight, int stream, int column) {
    const u32 start = clock();
    if (lane_index() == 0) full().init(1);
    publish_barriers();
    if (lane_index() == 0) full().arrive_expecting(column < kHidden ? 16 * 2 * kRank : 0);
    // The down projection's weights are needed first, and would share DRAM with these.
    while (kHeadStartClocks > 0 && u32(clock()) - start < kHeadStartClocks) continue;
    __syncwarp();
    const int half = lane_index() % 4;
    if (half >= 2 || column >= kHidden) return;
    copy_bytes(address(half), weight.at(stream * kHidden + column + half), 2 * kRank, full(),
               kEvictFirst);
  }

  KILN_DEVICE void wait() const { full().wait(0); }

  KILN_DEVICE void multiply(float* sums, int piece, uint4 token) const {
    const u32 offset = 16 * (4 * piece + lane_index() % 4);
    multiply_piece(sums, {load_shared(address(0) + offset), load_shared(address(1) + offset)},
                   token);
  }

 private:
  static KILN_DEVICE Barrier full() {
    __shared__ u64 barriers[kWarps];
    return {shared_address(&barriers[threadIdx.x / 32])};
  }

  static KILN_DEVICE u32 address(int half) {
    return shared_address(dynamic_shared) +
           (threadIdx.x / 32 * 16 + 8 * half + lane_index() / 4) * row_pitch(kRank);
  }
};
