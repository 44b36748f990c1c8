// A block's tiles, dealt round the grid of clusters.
//
// The rows are cut into bands, within which the token tiles run fastest. The blocks that run
// together then cover a patch of the output, and share its weights and tokens through L2. A pair of
// blocks takes two neighbouring tiles, of which the second may lie outside the output.
#pragma once

#include "dense_gemm/layout.cuh"

struct Walk {
  static constexpr int kAlongWeights = kSharesTokens ? 2 : 1;
  static constexpr int kAlongTokens = kSharesWeights ? 2 : 1;
  static constexpr u32 kWeightTiles = ceil_div(kOutputs, kAlongWeights* kTileOutputs);

  const WgmmaParams& params;
  u32 index = blockIdx.x / kClusterBlocks;

  KILN_DEVICE bool done() const { return index >= params.token_tiles * kWeightTiles; }

  // Its count of rows may be 0 or less.
  KILN_DEVICE Tile next() {
    const u32 first = index / kWeightTiles / params.band_tiles * params.band_tiles;
    const u32 in_band = index - first * kWeightTiles;
    const u32 band_tiles = min(params.band_tiles, params.token_tiles - first);
    const int weight_tile = in_band / band_tiles * kAlongWeights + block_rank() % kAlongWeights;
    const int token_tile =
        (first + in_band % band_tiles) * kAlongTokens + block_rank() % kAlongTokens;
    const int first_row = token_tile * params.tile_rows;
    index += gridDim.x / kClusterBlocks;
    return {0, weight_tile * kTileOutputs, first_row,
            min(params.tile_rows, params.rows - first_row)};
  }
};
