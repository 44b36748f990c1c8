// Where a warp keeps the fold of a tile's earlier pieces while it attends the next one.
//
// Sums stay in the order of the accumulators, so that a warp moves whole lines, and each lane reads
// back what it wrote itself.
#pragma once

#include "attention/prefill_tile.cuh"
#include "common/threads.cuh"

// A lane holds two of each eight dimensions.
constexpr int kEighths = kSliceDim / 8;

// For the upper or the lower 8 of a warp's rows.
struct RowStash {
  float2 pairs[kEighths][32];
  RowSoftmax rows[8];

  KILN_DEVICE float2& pair(int eighth) { return pairs[eighth][lane_index()]; }
  KILN_DEVICE RowSoftmax& softmax() { return rows[lane_index() / 4]; }
};

using WarpStash = RowStash[2];

static_assert(sizeof(WarpStash) == 16 * sizeof(float) * (kSliceDim + kStashExtraFloats));

KILN_DEVICE WarpStash& stash_in_workspace(const PrefillParams& params, int warp) {
  return reinterpret_cast<WarpStash*>(params.stashes)[blockIdx.x * (kTileRows / 16) + warp];
}
