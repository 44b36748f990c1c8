// One projection of every expert, as a grouped GEMM on mma.sync and cp.async.
#include "gemm/portable_tile.cuh"

// An expert's token tiles are neighbours, so that they share their weights in L2.
KILN_DEVICE Tile tile_at(const Grouping& grouping, i64 index) {
  const ExpertRows group = grouping.tiles[index / kWeightTiles];
  const u32 within = index - i64{group.first_tile} * kWeightTiles;
  const u32 token_tiles = ceil_div(group.rows, kTokenTile);
  const int skipped_rows = within % token_tiles * kTokenTile;
  return {group.expert, group.first_row + skipped_rows, min(group.rows - skipped_rows, kTokenTile),
          int(within / token_tiles) * kTileSlabs + warp_index() * kWarpSlabs};
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    gemm_portable(const __grid_constant__ PortableParams params) {
  join_kernel_chain();
  const i64 tiles = i64{*params.grouping.tile_count} * kWeightTiles;
  for (i64 index = blockIdx.x; index < tiles; index += gridDim.x) {
    const Tile tile = tile_at(params.grouping, index);
    Sums sums = {};
    multiply_tile(sums, params, tile);
    Element* target =
        params.out + (tile.first_row + lane_index() / 4) * params.out_stride + lane_index() % 4 * 2;
    finish_tile(sums, params, tile, [&](int row, int output, float2 values) {
      const u32 pair = transpose_matrix(pack(values.x, values.y));
      if (row + lane_index() / 4 < tile.rows && output < kOutputs) {
        *reinterpret_cast<u32*>(target + row * params.out_stride + output) = pair;
      }
    });
  }
}
