// The grouped wgmma GEMM's shared memory.
#pragma once

#include "gemm/stripes.cuh"
#include "gemm/wgmma_params.h"
#include "gemm/wgmma_stages.cuh"
#include "gemm/wgmma_store.cuh"
#include "gemm/wgmma_tokens.cuh"

constexpr int kSteps = ceil_div(kDepth, kStageDepth);

using Walk = TileWalk<kTileSlabs * kSlabOutputs, kMulticast, kStriped>;
using Store = TileStore<kSlabs, kUpLeads>;
using ScaleRing = Ring<kScaleSlots>;  // a slot for each tile in flight

using WriterRing = Ring<1>;  // a consumer warpgroup fills it, and its writer warp empties it

KILN_DEVICE Walk walk_of(const WgmmaParams& params) {
  return Walk(params.grouping, params.stripes.columns);
}

// Where a warp stores its tiles.
struct Destination {
  const WgmmaParams& params;
  StripeReporter reporter;

  // Call it after each tile is stored, and before the first.
  KILN_DEVICE bool has_more(const Walk& walk) {
    if constexpr (kStriped) reporter.reach(params.stripes, walk.stripe);
    return !walk.done();
  }

  // Where the first row's output 0 would lie.
  KILN_DEVICE Element* origin() const {
    if constexpr (!kStriped) return params.out;
    return params.out + reporter.reported * (params.stripes.stride - params.stripes.columns);
  }
};

struct Shared : Stages<kMulticast> {
  static constexpr int kStagingBytes =
      kWriterWarps ? kTokenTile * Store::kWidth * sizeof(Element) : Store::kBytes;

  static constexpr int kStaging = kStages * kStageBytes;
  static constexpr int kRing = kStaging + kConsumers * kStagingBytes;
  static constexpr int kScaleRing = kRing + StageRing::kBarrierBytes;
  static constexpr int kWriterRings = kScaleRing + ScaleRing::kBarrierBytes;
  static constexpr int kScales = kWriterRings + kConsumers * WriterRing::kBarrierBytes;

  static KILN_DEVICE u32 staging(int warpgroup) { return at(kStaging + warpgroup * kStagingBytes); }
  static KILN_DEVICE StageRing ring() { return {at(kRing)}; }
  static KILN_DEVICE ScaleRing scale_ring() { return {at(kScaleRing)}; }
  static KILN_DEVICE WriterRing writer_ring(int warpgroup) {
    return {at(kWriterRings + warpgroup * WriterRing::kBarrierBytes)};
  }
};
