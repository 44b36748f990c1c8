// The wgmma backend's cost model, which ranks tiles and cuts each run's rows.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "ops/dense_gemm/tiles.h"

namespace kiln::dense_gemm {

// How a run's rows are cut. Counts are of clusters' tiles.
struct Cut {
  int tile_rows = 0;
  int token_tiles = 0;
  int weight_tiles = 0;

  [[nodiscard]] int tiles() const { return token_tiles * weight_tiles; }
};

// Finds a run's cheapest cut, which is often the one that fills the last wave. A model's layers
// follow one another with the same rows, so it remembers the last. Allocates and locks nothing.
class RowCutter {
 public:
  RowCutter(const Descriptor& descriptor, const Tiles& tiles, int sm_count)
      : descriptor_(descriptor), tiles_(tiles), sm_count_(sm_count) {}

  [[nodiscard]] Cut cut(int rows) const;

 private:
  const Descriptor& descriptor_;
  Tiles tiles_;
  int sm_count_;
  mutable std::atomic<std::uint64_t> last_ =
      0;  // the rows above a tile's, which threads see together
};

// Legal tiles for a bucket, best guess first.
std::vector<Tiles> ranked_tiles(const Descriptor& descriptor, int rows, const Target& target);

}  // namespace kiln::dense_gemm
