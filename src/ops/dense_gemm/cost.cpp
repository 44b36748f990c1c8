#include "ops/dense_gemm/cost.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "ops/gemm/cost.h"
#include "ops/tile_fields.h"

namespace kiln::dense_gemm {
namespace {

using gemm::wgmma::kSlabRows;
using gemm::wgmma::operand_bytes;

// Fitted to 276 timings of transposed tiles on an H100, with a median error of about 5%. On 112
// more, of both kinds of 16-bit tile from 512 rows on, it is 3%.
constexpr double kClocksPerUs = 1670;
constexpr double kPowerSlowdown = 0.135;  // with every SM busy
constexpr double kSmLoadBytesPerUs = 97e3;
constexpr double kL2BytesPerUs = 5.43e6;
constexpr double kDramBytesPerUs = 2.82e6;
constexpr double kStoredSumsPerUs = 146e3;
constexpr double kClusterUs = 1;

constexpr std::size_t kMostCandidates = 8;
constexpr double kUnknownTileMargin = 1.15;  // that it must promise, to be the best guess

// The 8-norm: little more than the slowest, unless another comes close.
double overlapped_us(std::initializer_list<double> bounds) {
  double sum = 0;
  for (const double us : bounds) {
    const double fourth = us * us * us * us;
    sum += fourth * fourth;
  }
  return std::sqrt(std::sqrt(std::sqrt(sum)));
}

// For 32 bytes of a tile's depth.
double product_clocks(const gemm::Shape& shape, const Tiles& tiles, int tile_rows) {
  const double width = tiles.upright != 0 ? tiles.weight_rows : tile_rows;
  const double products = tiles.warpgroups * std::max(width / 2, 27 + width / 4);
  // The warpgroups scale their FP8 parts side by side.
  const double scaling = shape.is_fp8() ? 17 + (tiles.upright != 0 ? 0.125 : 0.53) * width : 0;
  return tiles.slabs() * (products + scaling);
}

// How often L2 delivers the weights. Most blocks of a wave want the same few tokens, which costs
// little, so multicasting those saves nothing here. It even puts a weight's readers in different
// clusters, where without clusters they are neighbours and are sometimes served together.
int weight_reads(const Tiles& tiles, const Cut& cut) {
  return tiles.multicast == kNoMulticast ? std::max(1, cut.token_tiles - 1) : cut.token_tiles;
}

Cut cut_at(const gemm::Shape& shape, const Tiles& tiles, int rows, int tile_rows) {
  return {.tile_rows = tile_rows,
          .token_tiles = ceil_div(rows, tile_rows * (tiles.multicast == kSharedWeights ? 2 : 1)),
          .weight_tiles = ceil_div(shape.weight_rows(),
                                   tiles.weight_rows * (tiles.multicast == kSharedTokens ? 2 : 1))};
}

// On an H100, without the launch.
double cut_us(const Descriptor& descriptor, const Tiles& tiles, int rows, int tile_rows,
              int sm_count) {
  const gemm::Shape& shape = descriptor.shape;
  const Cut cut = cut_at(shape, tiles, rows, tile_rows);
  const int blocks = cluster_blocks(descriptor, tiles);
  const int resident = std::max(1, sm_count / blocks);
  const double row_bytes = shape.depth * operand_bytes(shape);
  const double own_bytes = row_bytes / (tiles.spread_pieces != 0 ? blocks : 1);
  const double product_us = own_bytes / 32 * product_clocks(shape, tiles, tile_rows) / kClocksPerUs;
  const double load_us = own_bytes * (tiles.weight_rows + tile_rows) / kSmLoadBytesPerUs;
  const double dram_us = row_bytes * (1.0 * shape.weight_rows() + rows) / kDramBytesPerUs;
  const double l2_us = row_bytes * shape.weight_rows() * weight_reads(tiles, cut) / kL2BytesPerUs;
  const auto wave_us = [&](double count) {
    const double share = count / cut.tiles();
    return overlapped_us({product_us * (1 + kPowerSlowdown * count / resident), load_us,
                          share * dram_us, share * l2_us}) +
           tiles.weight_rows * tile_rows / kStoredSumsPerUs;
  };
  const int full_waves = cut.tiles() / resident;
  const int left = cut.tiles() % resident;
  return full_waves * wave_us(resident) + (left > 0 ? wave_us(left) : 0) +
         (blocks > 1 ? kClusterUs : 0);
}

struct Height {
  int tile_rows;
  double us;
};

Height cheapest_height(const Descriptor& descriptor, const Tiles& tiles, int rows, int sm_count) {
  int tile_rows = std::min(tiles.token_tile, round_up(rows, tiles.token_step));
  Height best{tile_rows, cut_us(descriptor, tiles, rows, tile_rows, sm_count)};
  while ((tile_rows -= tiles.token_step) > 0) {
    const double us = cut_us(descriptor, tiles, rows, tile_rows, sm_count);
    if (us < best.us) best = {tile_rows, us};
  }
  return best;
}

// A tile of few rows takes more of each at once, which is up to 6% faster in a decode.
int stage_depth(const Descriptor& descriptor, const Tiles& tiles) {
  constexpr int kDeepest = 512;
  const gemm::Shape& shape = descriptor.shape;
  const int rows = tiles.token_tile + tiles.weight_rows;
  const bool is_slim = rows <= 64 && tiles.token_tile <= 16 && !shape.is_fp8();
  if (is_slim && descriptor.pieces() == 1 && shape.depth % kDeepest == 0) return kDeepest;
  return (rows <= 128 ? 256 : 128) / operand_bytes(shape);
}

// Appends those of the tiles' kinds of cluster that are legal.
void append_clusters(const Descriptor& descriptor, Tiles tiles, int rows, const Target& target,
                     std::vector<Tiles>& legal) {
  tiles.depth = stage_depth(descriptor, tiles);
  tiles.blocks_per_sm = 1;
  tiles.stream_weights = rows <= tiles.token_tile ? 1 : 0;
  tiles.band_rows = 2048;
  for (const int kind : {0, 1, 2, 3}) {
    tiles.multicast = kind % 3;
    tiles.spread_pieces = kind / 3;
    tiles.stages = most_stages(descriptor, tiles, target);
    if (tiles.stages >= 3 && objection(descriptor, tiles, target).empty()) legal.push_back(tiles);
  }
}

std::vector<Tiles> transposed_tiles(const Descriptor& descriptor, int rows, const Target& target) {
  std::vector<Tiles> legal;
  int narrower = 0;
  for (const int token_tile : {8, 16, 32, 64, 96, 128, 192, 256}) {
    if (token_tile > rows) break;
    const int wide_step = token_tile <= 128 ? 16 : 32;
    for (const int weight_rows : {32, 48, 64, 128, 192, 256}) {
      const int slabs = ceil_div(weight_rows, kSlabRows);
      append_clusters(descriptor,
                      {.token_tile = token_tile,
                       .token_step = token_tile <= 16 ? 8 : wide_step,
                       .weight_rows = weight_rows,
                       .warpgroups = slabs == 4 ? 2 : slabs,
                       .scale_steps = descriptor.fp8_x && token_tile >= 128 ? 8 : 1},
                      rows, target, legal);
    }
    // Those would make the same cut as a narrower tile, with fewer stages.
    std::erase_if(legal, [&](const Tiles& tiles) {
      return tiles.token_tile == token_tile &&
             cheapest_height(descriptor, tiles, rows, gemm::kSms).tile_rows <= narrower;
    });
    narrower = token_tile;
  }
  return legal;
}

void append_upright_tiles(const Descriptor& descriptor, int rows, const Target& target,
                          std::vector<Tiles>& legal) {
  for (const int token_tile : {128, 192, 256}) {
    if (token_tile > rows) break;
    for (int weight_rows = 64; weight_rows <= 256; weight_rows += 16) {
      append_clusters(descriptor,
                      {.token_tile = token_tile,
                       .token_step = token_tile,
                       .weight_rows = weight_rows,
                       .warpgroups = token_tile == 192 ? 3 : 2,
                       .scale_steps = descriptor.fp8_x ? 8 : 1,
                       .upright = 1,
                       .take_turns = descriptor.shape.is_fp8() ? 1 : 0},
                      rows, target, legal);
    }
  }
}

// Of the upright FP8 tiles, the model was checked only on those that span a scale block.
bool is_well_known(const Descriptor& descriptor, const Tiles& tiles) {
  return tiles.upright == 0 || !descriptor.shape.is_fp8() ||
         (tiles.token_tile == 256 && tiles.weight_rows == 128 && tiles.multicast == kSharedWeights);
}

}  // namespace

Cut RowCutter::cut(int rows) const {
  const auto wanted = static_cast<std::uint64_t>(rows);
  std::uint64_t last = last_.load(std::memory_order_relaxed);
  if (last >> 32 != wanted) {
    last = wanted << 32 | cheapest_height(descriptor_, tiles_, rows, sm_count_).tile_rows;
    last_.store(last, std::memory_order_relaxed);
  }
  return cut_at(descriptor_.shape, tiles_, rows, static_cast<int>(last & 0xffffffff));
}

std::vector<Tiles> ranked_tiles(const Descriptor& descriptor, int rows, const Target& target) {
  const auto cost = [&](const Tiles& tiles) {
    return cheapest_height(descriptor, tiles, rows, gemm::kSms).us;
  };
  std::vector<Tiles> legal = transposed_tiles(descriptor, rows, target);
  append_upright_tiles(descriptor, rows, target, legal);
  rank_by_cost(legal, cost, legal.size());
  const auto known = std::ranges::find_if(
      legal, [&](const Tiles& tiles) { return is_well_known(descriptor, tiles); });
  if (known != legal.end() && cost(*known) < kUnknownTileMargin * cost(legal.front())) {
    std::rotate(legal.begin(), known, known + 1);
  }
  legal.resize(std::min(legal.size(), kMostCandidates));
  return legal;
}

}  // namespace kiln::dense_gemm
