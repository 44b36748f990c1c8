// The shared memory of Mamba-2's chunked scan, and the products that read it.
#pragma once

#include "common/mma.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "mamba/spans.cuh"

constexpr int kStateWarps = kBlockDims / 16;
constexpr int kScoreWarps = kSummarize ? 0 : kChunkTokens / 16;
constexpr int kMoverThreads = kThreads - 32 * (kStateWarps + kScoreWarps);
constexpr int kBlocksAcross = kChannels / kBlockDims;
constexpr int kTokenSteps = kChunkTokens / kMmaDepth;
constexpr int kStateSteps = kStateDim / kMmaDepth;

// [kChunkTokens, any width]: b, c and the scores.
using TokenTile = PanelTile<kChunkTokens>;

KILN_DEVICE u32 chunk_address(const TokenTile& tile, int row, int chunk) {
  return tile.row_address(chunk / 8, 0) + swizzled(row, chunk % 8);
}

// [kChunkTokens, kBlockDims]: x, which y replaces, and z. An odd count of 16-byte chunks in a row
// spreads a matrix over the banks.
struct ChannelTile {
  static constexpr int kPitch = 2 * kBlockDims + 16;
  static constexpr int kBytes = kChunkTokens * kPitch;

  u32 address;

  KILN_DEVICE u32 chunk_address(int row, int chunk) const {
    return address + row * kPitch + chunk * 16;
  }
};

// With G the running sum of step * a * log2(e) through the chunk:
struct Decays {
  float sums[kChunkTokens];        // G
  float steps[kChunkTokens];       // 0 past the chunk's last token
  float from_start[kChunkTokens];  // 2^G
  float to_end[kChunkTokens];      // step * 2^(the last G - G)
};

struct alignas(16) ChunkOrder {
  Piece piece;
  int first;
  int tokens;  // 0: the span has no more
  float elapsed;
};

// Orders outlive their stages, so that one is written while that of the same stage is still read.
constexpr int kOrders = 8;
static_assert(kStages >= 3 && kStages < kOrders);

struct Shared {
  static constexpr int kStateTileBytes = ceil_div(kStateDim, 64) * TokenTile::kPanelBytes;
  static constexpr int kC = kStages * kStateTileBytes;
  static constexpr int kScores = kC + (kSummarize ? 0 : kStages * kStateTileBytes);
  static constexpr int kX = kScores + (kSummarize ? 0 : 2 * TokenTile::kPanelBytes);
  static constexpr int kZ = kX + kStages * ChannelTile::kBytes;
  static constexpr int kDecays = kZ + (kGate && !kSummarize ? kStages * ChannelTile::kBytes : 0);
  static constexpr int kOrderRing = kDecays + kStages * sizeof(Decays);
  static_assert(kOrderRing + kOrders * sizeof(ChunkOrder) == kSharedBytes);

  u32 chunk;  // counts through the block's span

  KILN_DEVICE TokenTile b() const { return {at(stage() * kStateTileBytes)}; }
  KILN_DEVICE TokenTile c() const { return {at(kC + stage() * kStateTileBytes)}; }
  KILN_DEVICE TokenTile scores() const {
    return {at(kScores + chunk % 2 * TokenTile::kPanelBytes)};
  }
  KILN_DEVICE ChannelTile x() const { return {at(kX + stage() * ChannelTile::kBytes)}; }
  KILN_DEVICE ChannelTile z() const { return {at(kZ + stage() * ChannelTile::kBytes)}; }
  KILN_DEVICE Decays& decays() const {
    return reinterpret_cast<Decays*>(dynamic_shared + kDecays)[stage()];
  }
  KILN_DEVICE ChunkOrder& order() const {
    return reinterpret_cast<ChunkOrder*>(dynamic_shared + kOrderRing)[chunk % kOrders];
  }

 private:
  KILN_DEVICE u32 stage() const { return chunk % kStages; }
  static KILN_DEVICE u32 at(u32 offset) { return shared_address(dynamic_shared) + offset; }
};

KILN_DEVICE int block_span() { return blockIdx.x / kBlocksAcross; }
KILN_DEVICE int block_channel() { return blockIdx.x % kBlocksAcross * kBlockDims; }
KILN_DEVICE int block_head() { return block_channel() / kHeadDim; }

// All warps meet once for each chunk, each role from its own loop.
KILN_DEVICE void end_tick() { named_barrier_sync(0, kThreads); }

// For a role that wrote what the products of another will read.
KILN_DEVICE void publish_and_end_tick() {
  if constexpr (kWgmma) fence_async_proxy();
  end_tick();
}

// A lane's pair of columns in an accumulator's 8 x 8 matrix.
KILN_DEVICE int pair_column() { return lane_index() % 4 * 2; }

// Stores that pair in its row's 16-byte chunk.
KILN_DEVICE void store_pair(u32 chunk_address, u32 pair) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(chunk_address + 2 * pair_column()), "r"(pair)
               : "memory");
}

// The address that a lane gives for the 16 x 16 square at (16 * down, 16 * across), whose four
// matrices then come down first or across first.
template <bool kDownFirst>
KILN_DEVICE u32 square_address(const TokenTile& tile, int down, int across) {
  const int second = lane_index() / 8 % 2, later = lane_index() / 16;
  const u32 in_first_square =
      swizzled(8 * (kDownFirst ? second : later) + lane_index() % 8, kDownFirst ? later : second);
  return tile.row_address(across / 4, 16 * down) + (in_first_square ^ (across % 4 * 32));
}

// Adds 16 terms to a warp's 16 x kColumns product. The terms run along the tile's rows, or else
// across them. mma.sync leaves out the squares of columns that are not wanted; a wgmma is only
// issued, for the whole warpgroup.
template <int kColumns, bool kAcrossRows, typename Wanted>
KILN_DEVICE void multiply(float* d, const u32* a, const TokenTile& tile, int step, bool accumulate,
                          Wanted wanted) {
  if constexpr (kWgmma) {
    Wgmma<kColumns, true, kAcrossRows>::run(
        d, a, kAcrossRows ? tile.across_rows(step) : tile.along_rows(step), accumulate);
  } else {
#pragma unroll
    for (int square = 0; square < kColumns / 16; ++square) {
#pragma unroll
      for (int i = 0; i < 8; ++i) d[8 * square + i] = accumulate ? d[8 * square + i] : 0.0f;
      if (!wanted(square)) continue;
      u32 b[4];
      if constexpr (kAcrossRows) {
        load_matrices_transposed(b, square_address<true>(tile, step, square));
      } else {
        load_matrices(b, square_address<false>(tile, square, step));
      }
      mma(d + 8 * square, a, b);
      mma(d + 8 * square + 4, a, b + 2);
    }
  }
}

KILN_DEVICE bool every_square(int) { return true; }

// The order of wgmmas, which mma.sync does not need. Registers pass through `settle` before a
// product reads them, and after it has ended.
template <typename T, int kCount>
KILN_DEVICE void settle(T (&registers)[kCount]) {
  if constexpr (kWgmma) pin<kCount>(registers);
}

template <typename Products>
KILN_DEVICE void start_products(Products products) {
  if constexpr (kWgmma) wgmma_fence();
  products();
  if constexpr (kWgmma) wgmma_commit();
}

template <int kStillRunning>
KILN_DEVICE void wait_for_products() {
  if constexpr (kWgmma) wgmma_wait<kStillRunning>();
}
