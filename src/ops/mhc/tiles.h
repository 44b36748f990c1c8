#pragma once

#include <vector>

#include "mhc/params.h"
#include "ops/mhc/descriptor.h"
#include "ops/tile_fields.h"

namespace kiln::mhc {

constexpr int kLeastSliceWarps = 2;

struct Tiles {
  // The first kernel.
  int slice_warps = 0;  // each keeps 32 columns
  int stages = 0;
  int blocks_per_sm = 0;
  int evict_early = 0;  // what leaves L2 first. 1: the rows loaded; 2: those stored; 3: both
  // Of a single pass's `out`, that it normalises together. 0 leaves that to the second kernel.
  int norm_steps = 0;
  int norm_lag = 0;  // further steps that it holds, so as seldom to wait for another slice
  int patience = 0;  // how often it asks for the other slices' sums before it gives up
  // The second.
  int lane_chunks = 0;  // 16-byte chunks of a row that one thread takes
  int token_lanes = 0;  // that add up one token's partials

  [[nodiscard]] SliceLayout layout() const {
    return {32 * slice_warps, stages, norm_steps > 0 ? norm_steps + norm_lag : 0};
  }
};

std::span<const TileField<Tiles>> tile_fields();

// Null if the tiles are legal.
const char* tile_flaw(const Descriptor& descriptor, const Tiles& tiles, const Target& target);

std::vector<Tiles> guess_tiles(const Descriptor& descriptor, residual::TokenBucket bucket,
                               const Target& target);

}  // namespace kiln::mhc
