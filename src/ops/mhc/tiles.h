#pragma once

#include <vector>

#include "mhc/params.h"
#include "ops/mhc/descriptor.h"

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

Config to_config(const Tiles& tiles);

// Throws KILN_INVALID_ARGUMENT if the config is not legal.
Tiles legal_tiles(const Config& config, const Target& target);

std::vector<Tiles> guess_tiles(const Descriptor& descriptor, residual::TokenBucket bucket,
                               const Target& target);

}  // namespace kiln::mhc
