// The wgmma backend's cost model, which ranks tiles and cuts each run's rows.
#pragma once

#include <vector>

#include "ops/dense_gemm/tiles.h"

namespace kiln::dense_gemm {

// How a run's rows are cut. Counts are of clusters' tiles.
struct Cut {
  int tile_rows = 0;
  int token_tiles = 0;
  int weight_tiles = 0;
  double us = 0;  // on an H100, without the launch

  [[nodiscard]] int tiles() const { return token_tiles * weight_tiles; }
};

// The cheapest, which is often the one that fills the last wave. Allocates nothing.
Cut cut_rows(const Descriptor& descriptor, const Tiles& tiles, int rows, int sm_count);

// Legal tiles for a bucket, best guess first.
std::vector<Tiles> ranked_tiles(const Descriptor& descriptor, int rows, const Target& target);

}  // namespace kiln::dense_gemm
