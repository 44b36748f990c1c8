// A block's place in the first kernel: one slice of the columns, and in each turn a step of tokens.
#pragma once

#include "common/memory.cuh"
#include "mhc/params.h"
#include "residual/arithmetic.cuh"

using namespace kiln::mhc;

constexpr SliceLayout kLayout{kThreads, kStages, kHeldSteps};
constexpr int kWarps = kThreads / 32;
static_assert(kLayout.bytes() == kSharedBytes && kThreads >= 64 &&
              kSlices == ceil_div(kHidden, kThreads));

KILN_DEVICE int first_column() { return blockIdx.x % kSlices * kThreads; }

// Of the chunk that the lane updates.
KILN_DEVICE int lane_column() {
  return first_column() + threadIdx.x / 32 * 32 + lane_index() % 4 * kChunkElements;
}

// Blocks of one slice take steps in turn, so that the whole grid moves from front to back.
KILN_DEVICE int step_of(int turn) { return blockIdx.x / kSlices + turn * (gridDim.x / kSlices); }
KILN_DEVICE int first_token(int turn) { return step_of(turn) * kStepTokens; }

KILN_DEVICE void store_row_chunk_if(bool wanted, Element* target, uint4 chunk) {
  if constexpr (kEvictStores) {
    store_passing_chunk_if(wanted, target, chunk);
  } else {
    store_chunk_if(wanted, target, chunk);
  }
}
