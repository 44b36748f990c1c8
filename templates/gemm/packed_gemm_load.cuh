// The packed GEMM's stages, and the producers that fill them. A stage is kPanels blocks of K: as
// many panels of tokens, and as many blocks of each of the tile's bands.
#pragma once

#include "gemm/packed.cuh"
#include "gemm/packed_gemm_params.h"
#include "gemm/wgmma_store.cuh"
#include "gemm/wgmma_tokens.cuh"

constexpr int kTileBands = kConsumers * kBands;
constexpr int kBandOutputs = PackedLayout::kBandRows / (kGated ? 2 : 1);
constexpr int kSteps = ceil_div(kPackedBlocks, kPanels);
// A bulk copy holds its warp for some 200 clocks, so the producer's warps share out the bands.
constexpr int kTokenWarp = 3;  // of contiguous input
constexpr int kFreeWarps = kGathers ? 4 : kTokenWarp;
constexpr int kWeightWarps = kTileBands < kFreeWarps ? kTileBands : kFreeWarps;
// On a stage's `full` barrier: one for each band, and every gathering thread or the tokens' one.
constexpr int kProducerArrivals = kTileBands + (kGathers ? 128 : 1);
static_assert(kThreads == 128 * (kConsumers + 1) && kPanels <= kPackedBlocks);
static_assert(PackedLayout::kBlockDepth == kPanelElements);

using Walk = TileWalk<kTileBands * kBandOutputs>;
using Store = TileStore<kBands>;
using StageRing = Ring<kStages>;

struct Shared {
  static constexpr int kTokenBytes = kPanels * TokenTile::kPanelBytes;
  static constexpr int kBandBytes = kPanels * kPackedBlockBytes;
  static constexpr int kBandFactorBytes = PackedLayout::kBandRows * sizeof(float);

  static constexpr int kWeights = kStages * kTokenBytes;
  static constexpr int kFactors = kWeights + kStages * kTileBands * kBandBytes;
  static constexpr int kStaging = kFactors + kStages * kTileBands * kBandFactorBytes;
  static constexpr int kRing = kStaging + kConsumers * Store::kBytes;
  static_assert(kRing + StageRing::kBarrierBytes <= kSharedBytes);

  static KILN_DEVICE TokenTile tokens(int stage) { return {kSharedBase + stage * kTokenBytes}; }
  static KILN_DEVICE int band_offset(int stage, int band) {
    return kWeights + (stage * kTileBands + band) * kBandBytes;
  }
  static KILN_DEVICE int factors_offset(int stage, int band) {
    return kFactors + (stage * kTileBands + band) * kBandFactorBytes;
  }
  static KILN_DEVICE u32 staging(int warpgroup) {
    return kSharedBase + kStaging + warpgroup * Store::kBytes;
  }
  static KILN_DEVICE StageRing ring() { return {kSharedBase + kRing}; }
};

KILN_DEVICE void copy_bytes(u32 address, const unsigned char* source, int bytes, Barrier full) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(address),
      "l"(source), "r"(bytes), "r"(full.address), "l"(kStreamWeights ? kEvictFirst : kEvictNormal)
      : "memory");
}

// One warp's bands of a tile.
struct WeightLoader {
  static constexpr int kOwnBands = ceil_div(kTileBands, kWeightWarps);

  const int warp;
  const unsigned char* expert;
  int first_band;  // in the expert

  KILN_DEVICE WeightLoader(const PackedGemmParams& params, const Tile& tile, int warp)
      : warp(warp),
        expert(params.weights +
               __shfl_sync(kAllLanes, tile.expert, 0) * params.expert_stride_bytes),
        first_band(__shfl_sync(kAllLanes, u32(tile.first_output) / kBandOutputs, 0)) {}

  // For the whole warp.
  KILN_DEVICE void load(int step, const StageRing& ring) const {
    __syncwarp();
    if (!elect_one()) return;
#pragma unroll
    for (int i = 0; i < kOwnBands; ++i) {
      const int band = warp + i * kWeightWarps;
      if (band < kTileBands) load_band(band, step, ring);
    }
  }

 private:
  // A tile that overhangs the weights repeats their last band, whose outputs it does not store.
  // Past the end of K the tokens are zeros, and the weights need only be finite, so the band's last
  // blocks come again.
  KILN_DEVICE void load_band(int band, int step, const StageRing& ring) const {
    constexpr int kSpareBytes = (kSteps * kPanels - kPackedBlocks) * kPackedBlockBytes;
    const bool overhangs = kSpareBytes > 0 && step == kSteps - 1;
    const int bytes = Shared::kBandBytes - (overhangs ? kSpareBytes : 0);
    const int in_expert = min(first_band + band, kPackedBands - 1);
    const u32 target = kSharedBase + Shared::band_offset(ring.stage, band);
    const unsigned char* source = expert + packed_block_offset(in_expert, step * kPanels);
    ring.full().arrive_expecting(Shared::kBandBytes + (step == 0 ? Shared::kBandFactorBytes : 0));
    copy_bytes(target, source, bytes, ring.full());
    if (overhangs) {
      copy_bytes(target + bytes, source + bytes - kSpareBytes, kSpareBytes, ring.full());
    }
    if (step == 0) {
      copy_bytes(kSharedBase + Shared::factors_offset(ring.stage, band),
                 expert + kPackedFactorsOffset + in_expert * Shared::kBandFactorBytes,
                 Shared::kBandFactorBytes, ring.full());
    }
  }
};

template <typename Load>
KILN_DEVICE void fill_stages_of_tile(StageRing& ring, Load load) {
#pragma unroll 1
  for (int step = 0; step < kSteps; ++step) {
    ring.wait_until_empty();
    load(step);
    ring.advance();
  }
}

// The whole warpgroup gathers, besides loading the weights.
KILN_DEVICE void produce_gathered(const PackedGemmParams& params, Walk walk, int warp) {
  join_kernel_chain();
  for (StageRing ring = Shared::ring(); !walk.done();) {
    const Tile tile = walk.next();
    const TokenGather<kPanels> gather(params.grouping, tile);
    const WeightLoader weights(params, tile, warp);
    fill_stages_of_tile(ring, [&](int step) {
      weights.load(step, ring);
      gather.copy(Shared::tokens(ring.stage), params.gathered_x, params.x_stride_bytes, step);
      ring.full().arrive_after_copies();
    });
  }
  finish_copies();
}

// One thread loads the tokens. The weights stream without waiting for the kernel ahead.
KILN_DEVICE void produce_contiguous(const PackedGemmParams& params, Walk walk, int warp) {
  StageRing ring = Shared::ring();
  if (warp < kWeightWarps) {
    while (!walk.done()) {
      const WeightLoader weights(params, walk.next(), warp);
      fill_stages_of_tile(ring, [&](int step) { weights.load(step, ring); });
    }
  } else if (warp == kTokenWarp && elect_one()) {
    join_kernel_chain();
    while (!walk.done()) {
      const Tile tile = walk.next();
      fill_stages_of_tile(ring, [&](int step) {
        load_contiguous_tokens<kPanels>(Shared::tokens(ring.stage), params.contiguous_x, tile, step,
                                        ring.full());
      });
    }
  }
}
