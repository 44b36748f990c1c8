// The tile sizes of a wgmma GEMM, grouped or dense, and its stages of weights and tokens.
#pragma once

#include "common/pipeline.cuh"
#include "common/wgmma.cuh"
#include "gemm/activation.cuh"

// As the host's WeightFormat.
enum WgmmaFormat { kElementWeights, kTensorScales, kChannelScales, kBlockScales };

constexpr bool kFp8 = kFormat != kElementWeights;
constexpr int kOperandBytes = kFp8 ? 1 : 2;
constexpr int kConsumerWarps = 4 * kConsumers;
constexpr int kSlabs = ceil_div(kWeightRows, 64 * kConsumers);  // for each warpgroup
constexpr int kTileSlabs = kSlabs * kConsumers;
constexpr int kPanelDepth = kPanelRowBytes / kOperandBytes;
constexpr int kStageDepth = kPanels * kPanelDepth;
constexpr int kProductDepth = 32 / kOperandBytes;
// FP8 wgmma keeps too few bits for a long sum, so each span of K is summed apart, then scaled and
// added in FP32. The span depends on no tile parameter, and so neither do the result's bits.
constexpr int kSpans = kStageDepth / kSpanDepth;  // of a stage
// TMA cannot step backwards from up to gate, so the rows keep their order.
constexpr bool kUpLeads = kGated && kGateUpLayout == kUpFirst;
static_assert(kThreads == 128 * (kConsumers + 1));

constexpr int kSharingBlocks = kMulticast ? 2 : 1;  // that fill each other's stages

using WeightTile = PanelTile<kWeightRows>;
using TokenTile = PanelTile<kTokenTile>;
using StageRing = Ring<kStages>;

// The start of shared memory.
template <bool kInCluster>
struct Stages {
  static constexpr int kWeightBytes = kPanels * WeightTile::kPanelBytes;
  static constexpr int kStageBytes = kWeightBytes + kPanels * TokenTile::kPanelBytes;

  static KILN_DEVICE u32 at(int offset) {
    return (kInCluster ? shared_address(dynamic_shared) : kSharedBase) + offset;
  }

  static KILN_DEVICE WeightTile weights(int stage) { return {at(stage * kStageBytes)}; }
  static KILN_DEVICE TokenTile tokens(int stage) {
    return {at(stage * kStageBytes + kWeightBytes)};
  }
};
