#include "ops/dense_gemm/cost.h"

#include <algorithm>

#include "ops/gemm/cost.h"
#include "ops/tile_fields.h"

namespace kiln::dense_gemm {
namespace {

using gemm::wgmma::kSlabRows;
using gemm::wgmma::operand_bytes;

Cut cut_at(const Descriptor& descriptor, const Tiles& tiles, int rows, int tile_rows,
           int sm_count) {
  const gemm::Shape& shape = descriptor.shape;
  Cut cut{.tile_rows = tile_rows,
          .token_tiles = ceil_div(rows, tile_rows * (tiles.multicast == kSharedWeights ? 2 : 1)),
          .weight_tiles = ceil_div(shape.weight_rows(),
                                   tiles.weight_rows * (tiles.multicast == kSharedTokens ? 2 : 1))};
  const int blocks = cluster_blocks(descriptor, tiles);
  const int waves = ceil_div(cut.tiles(), std::max(1, sm_count / blocks));
  const double row_bytes =
      (tiles.spread_pieces != 0 ? descriptor.piece_depth() : shape.depth) * operand_bytes(shape);
  const int slabs = tiles.of_products().slabs() * tiles.warpgroups;
  const double product_us =
      row_bytes / 32 * slabs * std::max(tile_rows / 2.0, 18 + tile_rows / 4.0) / 1600;
  const double load_us =
      row_bytes * (tiles.weight_rows + tile_rows) / (tiles.multicast != 0 ? 85e3 : 75e3);
  const double each_us = std::max(product_us, load_us) + 0.2 * std::min(product_us, load_us) + 0.5;
  const double dram_us =
      1.0 * shape.weight_rows() * shape.depth * operand_bytes(shape) / gemm::kDramBytesPerUs;
  cut.us = std::max(waves * each_us, dram_us) + 0.2 * std::min(waves * each_us, dram_us);
  return cut;
}

}  // namespace

Cut cut_rows(const Descriptor& descriptor, const Tiles& tiles, int rows, int sm_count) {
  int tile_rows = std::min(tiles.token_tile, round_up(rows, tiles.token_step));
  Cut best = cut_at(descriptor, tiles, rows, tile_rows, sm_count);
  while ((tile_rows -= tiles.token_step) > 0) {
    const Cut cut = cut_at(descriptor, tiles, rows, tile_rows, sm_count);
    if (cut.us < best.us) best = cut;
  }
  return best;
}

std::vector<Tiles> ranked_tiles(const Descriptor& descriptor, int rows, const Target& target) {
  std::vector<Tiles> legal;
  for (const int token_tile : {8, 16, 32, 64, 96, 128, 192, 256}) {
    if (token_tile > rows) break;
    for (const int weight_rows : {32, 48, 64, 128, 192, 256}) {
      for (const int variant : {0, 1, 2, 3}) {
        Tiles tiles{.token_tile = token_tile,
                    .token_step = token_tile <= 16    ? 8
                                  : token_tile <= 128 ? 16
                                                      : 32,
                    .weight_rows = weight_rows,
                    .warpgroups = weight_rows <= 64    ? 1
                                  : weight_rows == 192 ? 3
                                                       : 2,
                    .depth = (token_tile + weight_rows <= 128 ? 256 : 128) /
                             operand_bytes(descriptor.shape),
                    .blocks_per_sm = 1,
                    .multicast = variant % 3,
                    .spread_pieces = variant / 3,
                    .stream_weights = rows <= token_tile ? 1 : 0,
                    .band_rows = 2048,
                    .scale_steps = 1};
        tiles.stages = most_stages(descriptor, tiles, target);
        if (tiles.stages >= 3 && objection(descriptor, tiles, target).empty())
          legal.push_back(tiles);
      }
    }
  }
  rank_by_cost(
      legal, [&](const Tiles& tiles) { return cut_rows(descriptor, tiles, rows, gemm::kSms).us; },
      8);
  return legal;
}

}  // namespace kiln::dense_gemm
