// The dense GEMM on mma.sync and cp.async: one tile for each block.
#include "dense_gemm/params.h"
#include "gemm/portable_tile.cuh"

using kiln::dense_gemm::Results;

// Both take what finish_tile gives.
KILN_DEVICE void store_elements(const Results& results, const Tile& tile, int first_row,
                                int first_output, float2 values) {
  u32 pair = transpose_matrix(pack(values.x, values.y));
  if (first_row + lane_index() / 4 >= tile.rows) return;
  const i64 row = tile.first_row + first_row + lane_index() / 4;
  const int output = first_output + lane_index() % 4 * 2;
  if (kResidual && results.residual != nullptr) {
    const Element* residual = static_cast<const Element*>(results.residual);
    const float2 addends =
        unpack(*reinterpret_cast<const u32*>(residual + row * results.residual_stride + output));
    pair = pack(unpack(pair).x + addends.x, unpack(pair).y + addends.y);
  }
  *reinterpret_cast<u32*>(results.elements + row * results.element_stride + output) = pair;
}

KILN_DEVICE void store_floats(const Results& results, const Tile& tile, int first_row,
                              int first_output, float2 values) {
  const int output = first_output - kElementOutputs + lane_index() / 4;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int in_tile = first_row + lane_index() % 4 * 2 + i;
    if (in_tile >= tile.rows) break;
    const i64 row = tile.first_row + in_tile;
    float value = i == 0 ? values.x : values.y;
    if (kResidual && results.residual != nullptr) {
      const float* residual = static_cast<const float*>(results.residual);
      value = __fadd_rn(value, residual[row * results.residual_stride + output]);
    }
    results.floats[row * results.float_stride + output] = value;
  }
}

// The token tiles of a band run fastest, so that blocks that run together share both operands.
KILN_DEVICE Tile own_tile(int rows) {
  constexpr u32 kBandTiles = 1024 / kTokenTile;
  const u32 first = blockIdx.x / (kBandTiles * kWeightTiles) * kBandTiles;
  const u32 in_band = blockIdx.x - first * kWeightTiles;
  const u32 band_tiles = min(kBandTiles, ceil_div<u32>(rows, kTokenTile) - first);
  const int first_row = (first + in_band % band_tiles) * kTokenTile;
  return {0, first_row, min(rows - first_row, kTokenTile),
          int(in_band / band_tiles) * kTileSlabs + warp_index() * kWarpSlabs};
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    dense_gemm_portable(const __grid_constant__ kiln::dense_gemm::PortableParams params) {
  const Tile tile = own_tile(params.rows);
  join_kernel_chain();
  Sums sums = {};
  multiply_tile(sums, params.tile, tile);
  finish_tile(sums, params.tile, tile, [&](int row, int output, float2 values) {
    if (kElementOutputs > 0 && output < kElementOutputs) {
      store_elements(params.results, tile, row, output, values);
    } else if (kElementOutputs < kOutputs && output < kOutputs) {
      store_floats(params.results, tile, row, output, values);
    }
  });
}
