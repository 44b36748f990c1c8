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
  int evict_early = 0;  // what leaves L2 first. 1: the rows loaded; 2: the new streams; 3: both
  // The second.
  int lane_chunks = 0;  // 16-byte chunks of a row that one thread takes
  int token_lanes = 0;  // that add up one token's partials

  [[nodiscard]] SliceLayout layout() const { return {32 * slice_warps, stages}; }
};

std::span<const TileField<Tiles>> tile_fields();

// Null if the tiles are legal.
const char* tile_flaw(const Tiles& tiles, const Target& target);

std::vector<Tiles> guess_tiles(const Descriptor& descriptor, residual::TokenBucket bucket,
                               const Target& target);

}  // namespace kiln::mhc
