// The frame of both wgmma kernels. One producer feeds a ring of weights and another a ring of two
// panels of tokens, so that neither waits for the other's consumers.
#pragma once

#include "common/cluster.cuh"
#include "hyper_connection/params.h"
#include "hyper_connection/tile.cuh"

constexpr int kConsumerWarps = kTileTokens / 16;
static_assert(kThreads == 32 * kConsumerWarps + 128);

template <int kWeightStageBytes>
struct Rings {
  static constexpr int kTokenStageBytes = 2 * kTokenPanelBytes;
  static constexpr u32 kTokensStart = kWeightStages * kWeightStageBytes;
  static constexpr u32 kBarriersStart = kTokensStart + kTokenStages * kTokenStageBytes;
  static_assert(kBarriersStart + 16 * (kWeightStages + kTokenStages) == kSharedBytes);

  Ring<kWeightStages> weights{base() + kBarriersStart};
  Ring<kTokenStages> tokens{base() + kBarriersStart + Ring<kWeightStages>::kBarrierBytes};

  KILN_DEVICE Rings() {
    if (threadIdx.x == 0) {
      if constexpr (kClusterBlocks == 1) trap_unless_shared_base_holds();
      weights.init(1, kClusterBlocks * kConsumerWarps);
      tokens.init(1, kConsumerWarps);
    }
    publish_barriers();
    if constexpr (kClusterBlocks > 1) cluster_sync();
  }

  static KILN_DEVICE u32 base() {
    return kClusterBlocks == 1 ? kSharedBase : shared_address(dynamic_shared);
  }

  KILN_DEVICE u32 weight_stage() const { return base() + weights.stage * kWeightStageBytes; }

  KILN_DEVICE u32 token_panel(int panel) const {
    return base() + kTokensStart + tokens.stage * kTokenStageBytes + panel * kTokenPanelBytes;
  }

  // Two boxes, `spacing` rows apart in the weight. In a cluster each block loads one, for both.
  KILN_DEVICE void load_weights(const TensorMap& map, int box_rows, int column, int row,
                                int spacing) const {
#pragma unroll
    for (int i = 0; i < 2 / kClusterBlocks; ++i) {
      const int box = i + cluster_rank();
      const u32 address = weight_stage() + box * box_rows * kPanelRowBytes;
      if constexpr (kClusterBlocks == 1) {
        tma_load(address, map, weights.full(), kEvictNormal, column, row + box * spacing, 0);
      } else {
        tma_multicast(0b11, address, map, weights.full(), kEvictNormal, column, row + box * spacing,
                      0);
      }
    }
  }

  // The block must stay while the other may still signal it.
  KILN_DEVICE void finish_weights() {
#pragma unroll 1
    for (int i = 0; kClusterBlocks > 1 && i < kWeightStages; ++i, weights.advance()) {
      weights.wait_until_empty();
    }
  }

  // For a warp that has stored into the stage, which TMA fills next.
  KILN_DEVICE void release_written_tokens() {
    fence_async_proxy();
    __syncwarp();
    tokens.release();
  }
};

KILN_DEVICE void release_weights(Ring<kWeightStages>& ring) {
  if constexpr (kClusterBlocks == 1) return ring.release();
  if (lane_index() < kClusterBlocks) arrive_in_block(ring.empty(), lane_index());
  ring.advance();
}

template <typename LoadWeights, typename LoadTokens, typename Consume>
KILN_DEVICE void take_roles(LoadWeights load_weights, LoadTokens load_tokens, Consume consume) {
  constexpr bool kMovesRegisters = kThreads > 256;
  const int producer = warp_index() - kConsumerWarps;
  if (producer < 0) {
    if constexpr (kMovesRegisters) take_registers_up_to<240>();
    consume();
  } else {
    if constexpr (kMovesRegisters) give_registers_down_to<24>();
    if (producer == 0 && lane_index() == 0) load_weights();
    if (producer == 1 && lane_index() == 0) load_tokens();
  }
}

// A warp moves its 16 rows of a panel in four passes, eight lanes to a row.
constexpr int kWarpPasses = 4;
KILN_DEVICE int warp_pass_row(int pass) { return first_warp_row() + 4 * pass + lane_index() / 8; }
