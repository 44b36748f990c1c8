// The frame of both wgmma kernels. One producer feeds a ring of weights and another a ring of two
// panels of tokens, so that neither waits for the other's consumers.
#pragma once

#include "hyper_connection/params.h"
#include "hyper_connection/tile.cuh"
#include "residual/bulk_copy.cuh"

using namespace kiln::hyper_connection;

constexpr int kConsumerWarps = kTileTokens / 16;
static_assert(kThreads == 32 * kConsumerWarps + 128);

template <int kWeightStageBytes>
struct Rings {
  static constexpr int kTokenStageBytes = 2 * kTokenPanelBytes;
  static constexpr u32 kTokensStart = kWeightStages * kWeightStageBytes;
  static constexpr u32 kNormsStart = kTokensStart + kTokenStages * kTokenStageBytes;
  static constexpr u32 kBarriersStart = kNormsStart + kTokenStages * kStageNormBytes;
  static_assert(kBarriersStart + 16 * (kWeightStages + kTokenStages) == kSharedBytes);

  Ring<kWeightStages> weights{kSharedBase + kBarriersStart};
  Ring<kTokenStages> tokens{kSharedBase + kBarriersStart + Ring<kWeightStages>::kBarrierBytes};

  KILN_DEVICE Rings() {
    if (threadIdx.x == 0) {
      trap_unless_shared_base_holds();
      weights.init(1, kConsumerWarps);
      tokens.init(1, kConsumerWarps);
    }
    publish_barriers();
  }

  KILN_DEVICE u32 weight_stage() const { return kSharedBase + weights.stage * kWeightStageBytes; }

  KILN_DEVICE u32 token_panel(int panel) const {
    return kSharedBase + kTokensStart + tokens.stage * kTokenStageBytes + panel * kTokenPanelBytes;
  }

  KILN_DEVICE u32 norm_row(int panel) const {
    return kSharedBase + kNormsStart + tokens.stage * kStageNormBytes + panel * kPanelRowBytes;
  }

  KILN_DEVICE void load_norm_weights(int panel, const Element* source) const {
    copy_bytes(norm_row(panel), source, kPanelRowBytes, tokens.full());
  }

  // The lane's pair of each eight columns.
  KILN_DEVICE void read_norm_weights(u32 (&pairs)[8], int panel) const {
#pragma unroll
    for (int first = 0; first < 8; first += 4) {
      load_matrices(pairs + first, norm_row(panel) + 16 * (first + lane_index() / 8));
    }
  }

  // Two boxes, `spacing` rows apart in the weight. Multicasting them to a pair of blocks was 1%
  // slower on an H100.
  KILN_DEVICE void load_weights(const TensorMap& map, int box_rows, int column, int row,
                                int spacing) const {
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      tma_load(weight_stage() + box * box_rows * kPanelRowBytes, map, weights.full(), kEvictNormal,
               column, row + box * spacing, 0);
    }
  }

  KILN_DEVICE void release_read_tokens() {
    __syncwarp();
    tokens.release();
  }

  // For a warp that has stored into the stage, which TMA fills next.
  KILN_DEVICE void release_written_tokens() {
    fence_async_proxy();
    release_read_tokens();
  }
};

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
