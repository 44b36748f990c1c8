// The dense wgmma GEMM's pieces of K, and its shared memory.
//
// K is cut into kPieces pieces, whose places the descriptor alone decides. Each is summed from
// zero, and the pieces are added in their order: by one block, or under kSpreadsPieces by a cluster
// with a block for each. Both give the same bits.
#pragma once

#include "dense_gemm/params.h"
#include "gemm/wgmma_stages.cuh"
#include "gemm/wgmma_store.cuh"

using kiln::dense_gemm::InputScales;
using kiln::dense_gemm::kScaleBlock;
using kiln::dense_gemm::Results;
using kiln::dense_gemm::WgmmaParams;

constexpr int kPieces = ceil_div(kDepth, kPieceDepth);
constexpr int kPieceSteps = ceil_div(kPieceDepth, kStageDepth);
static_assert(kPieces == 1 || kPieceDepth % kStageDepth == 0);
constexpr int kBlockPieces = kSpreadsPieces ? 1 : kPieces;
constexpr int kBlockSteps = kBlockPieces * kPieceSteps;  // of one tile

constexpr bool kSharesTokens = kMulticast && !kSharesWeights;
constexpr int kClusterBlocks = kSpreadsPieces ? kPieces : kSharingBlocks;
static_assert(!(kSpreadsPieces && kMulticast));

// A tile may leave part of its slabs unused. Those rows multiply whatever follows the weights in
// shared memory, and are never stored.
constexpr int kTileOutputs = kGated ? kWeightRows / 2 : kWeightRows;

// Under kSpreadsPieces, each block finishes so many groups of 8 tokens.
constexpr int kShareOctets = ceil_div(kTokenTile / 8, kPieces);

// A step's FP8 scales take the next slot of a ring. Up to kScaleSteps - 1 arrive ahead of their
// stage.
constexpr u32 kScaleSlots = kStages + kScaleSteps - 1;

using Store = TileStore<kSlabs, kUpLeads>;
using Sums = float[kSlabs][kTokenTile / 2];

KILN_DEVICE int block_rank() { return blockIdx.x % kClusterBlocks; }

KILN_DEVICE int first_step() { return kSpreadsPieces ? block_rank() * kPieceSteps : 0; }

struct Shared : Stages<(kClusterBlocks > 1)> {
  // A span's scales: one for each token, then one for each 8 weight rows. The padding puts
  // neighbouring spans in different banks.
  static constexpr int kTokenScaleBytes = ceil_div(kTokenTile, 16) * 16 * sizeof(float);
  static constexpr int kSpanScaleBytes = kTokenScaleBytes + (kTileSlabs * 8 + 4) * sizeof(float);
  // [piece][octet][slab][consumer thread], each a thread's four sums.
  static constexpr int kOctetBytes = kTileSlabs * 128 * sizeof(float4);

  static constexpr int kStaging = kStages * kStageBytes;
  static constexpr int kPartials = kStaging + !kUpright * kConsumers * Store::kBytes;
  static constexpr int kScales = kPartials + kSpreadsPieces * kPieces * kShareOctets * kOctetBytes;
  static constexpr int kRing = kScales + kFp8 * kScaleSlots * kSpans * kSpanScaleBytes;
  static_assert(kRing + StageRing::kBarrierBytes <= kSharedBytes);
  static_assert(kUpright || kStaging + (kTileSlabs * 64 - kWeightRows) * kPanelRowBytes <=
                                kSharedBytes + kPanels * TokenTile::kPanelBytes);

  static KILN_DEVICE u32 staging(int warpgroup) { return at(kStaging + warpgroup * Store::kBytes); }
  static KILN_DEVICE u32 scales(u32 slot, int span) {
    return at(kScales + (slot * kSpans + span) * kSpanScaleBytes);
  }
  static KILN_DEVICE StageRing ring() { return {at(kRing)}; }
};
