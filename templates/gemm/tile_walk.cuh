// The order in which a persistent grouped GEMM's blocks take their tiles.
#pragma once

#include "common/numeric.cuh"
#include "gemm/params.h"

using namespace kiln::gemm;

static_assert(kTokenTile % kTokenStep == 0);

struct Tile {
  int expert;
  int first_output;
  int first_row;
  int rows;
  bool shares_weights = false;  // with the other block of a pair
};

// A block's tiles, dealt round the grid. Within an expert the token tiles run fastest, so that
// blocks that run together share weights through L2. Their order turns from one weight tile to the
// next: a block that always drew the short ones would run ahead, and its weights would be read
// twice.
//
// With kPaired, blocks 2i and 2i + 1 take two token tiles of the same weights. An odd token tile
// that is left over pairs with itself on the next weights.
//
// With kInStripes, all experts' tiles of one stripe of outputs come before any of the next.
template <int kTileOutputs, bool kPaired = false, bool kInStripes = false>
struct TileWalk {
  static constexpr int kWeightTiles = ceil_div(kOutputs, kTileOutputs);
  static_assert(!kPaired || (kWeightTiles % 2 == 0 && !kInStripes));

  const ExpertRows* records;
  u32 stripe_tiles;  // along an expert's weights
  u32 count;         // of a stripe
  u32 index;         // in the stripe
  u32 stripe = 0;
  ExpertRows record;  // fetched a tile ahead

  KILN_DEVICE explicit TileWalk(const Grouping& grouping, u32 stripe_outputs = 0)
      : records(grouping.tiles),
        stripe_tiles(kInStripes ? stripe_outputs / kTileOutputs : kWeightTiles),
        count(*grouping.tile_count * stripe_tiles),
        index(blockIdx.x) {
    if constexpr (kInStripes) {
      fetch_record();
    } else {
      // The grid is no larger than the room for records, so this need not wait for the count.
      record = records[index / kWeightTiles];
    }
  }

  KILN_DEVICE bool done() const {
    return kInStripes ? stripe * stripe_tiles == kWeightTiles : index >= count;
  }

  KILN_DEVICE Tile current() const {
    const u32 token_tiles = ceil_div<u32>(record.rows, kTokenTile);
    const u32 in_expert = index - record.first_tile * stripe_tiles;
    const Place place = place_of(in_expert, token_tiles);
    const u32 token_tile = place.token_tile;
    // Even cuts: 520 rows make three tiles of 176 or so, not two of 256 and a sliver.
    const u32 units = ceil_div<u32>(record.rows, kTokenStep);
    const u32 least = units / token_tiles;
    const u32 longer = units % token_tiles;
    const int begin = (token_tile * least + min(token_tile, longer)) * kTokenStep;
    const int rows = (least + (token_tile < longer)) * kTokenStep;
    return {record.expert, int((stripe * stripe_tiles + place.weight_tile) * kTileOutputs),
            record.first_row + begin, min(rows, record.rows - begin), place.shares_weights};
  }

  KILN_DEVICE Tile next() {
    const Tile tile = current();
    index += gridDim.x;
    fetch_record();
    return tile;
  }

 private:
  struct Place {
    u32 weight_tile;
    u32 token_tile;
    bool shares_weights;
  };

  KILN_DEVICE void fetch_record() {
#pragma unroll 1
    for (; kInStripes && index >= count && !done(); ++stripe) index -= count;
    if (!done()) record = records[index / stripe_tiles];
  }

  static KILN_DEVICE Place place_of(u32 in_expert, u32 token_tiles) {
    if (!kPaired) {
      const u32 weight_tile = in_expert / token_tiles;
      return {weight_tile, (in_expert + weight_tile) % token_tiles, false};
    }
    const u32 first = in_expert / (2 * token_tiles) * 2;
    const u32 in_two = in_expert - first * token_tiles;
    const u32 even = token_tiles & ~1u;
    if (in_two < 2 * even) {
      const u32 weight_tile = first + (in_two >= even);
      return {weight_tile, (in_two + 2 * weight_tile) % even, true};
    }
    return {first + in_two % 2, even, false};
  }
};
