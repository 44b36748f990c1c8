// One tile of a GEMM, grouped or dense, on mma.sync and cp.async.
//
// Weights are the A operand: each warp owns kWarpSlabs slabs and multiplies them by all of the
// tile's tokens. A row's products are summed in the same order under every config.
#pragma once

#include "gemm/portable_slab.cuh"

constexpr int kWarps = kThreads / 32;
constexpr int kTileSlabs = kWarps * kWarpSlabs;
constexpr int kWeightTiles = ceil_div(kSlabs, kTileSlabs);
constexpr int kOctets = kTokenTile / 8;  // of tokens, each one mma wide

// A stage is the slabs and then the tokens, whose padding spreads eight rows over all banks.
constexpr int kTokenPitch = kStepDepth * 2 + 16;
constexpr int kTokensOffset = kTileSlabs * kSlabStepBytes;
constexpr int kStageBytes = kTokensOffset + kTokenTile * kTokenPitch;
static_assert(kStages * kStageBytes <= kSharedBytes && kStages >= 2);

struct Tile {
  int expert;
  int first_row;
  int rows;
  int first_slab;  // of this warp
};

// Eight lanes copy 128 bytes of a row.
struct TokenRows {
  static constexpr int kRowsPerPass = kThreads / 8;
  static constexpr int kPasses = ceil_div(kTokenTile, kRowsPerPass);

  int sources[kPasses];  // rows of x; negative: zeros

  KILN_DEVICE TokenRows(const Grouping& grouping, const Tile& tile) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = tile.first_row + own_row(pass);
      sources[pass] = own_row(pass) >= tile.rows ? -1 : kGathers ? grouping.row_tokens[row] : row;
    }
  }

  static KILN_DEVICE int own_row(int pass) { return pass * kRowsPerPass + threadIdx.x / 8; }

  KILN_DEVICE void copy(u32 address, const PortableParams& params, int step) const {
    const int column = step * kStepDepth + threadIdx.x % 8 * 8;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (kTokenTile % kRowsPerPass != 0 && own_row(pass) >= kTokenTile) break;
      const Element* source = params.x + i64{sources[pass]} * int(params.x_stride) + column;
#pragma unroll
      for (int unit = 0; unit < kStepUnits; ++unit) {
        copy_chunk_async(address + own_row(pass) * kTokenPitch + unit * 128 + threadIdx.x % 8 * 16,
                         source + unit * kUnitDepth,
                         sources[pass] >= 0 && is_within_depth(column + unit * kUnitDepth));
      }
    }
  }
};

using Sums = float[kWarpSlabs][kOctets][4];

KILN_DEVICE void multiply_stage(Sums& sums, u32 slabs, u32 tokens, int rows) {
  constexpr int kOctetsPerBranch = 4;
#pragma unroll 1
  for (int unit = 0; unit < kStepUnits; ++unit) {
    WeightFragments weights[kWarpSlabs];
#pragma unroll
    for (int slab = 0; slab < kWarpSlabs; ++slab) {
      weights[slab].load(slabs + slab * kSlabStepBytes, unit);
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (octet > 0 && octet % kOctetsPerBranch == 0 && octet * 8 >= rows) break;
      const TokenFragments inputs(tokens + octet * 8 * kTokenPitch, kTokenPitch, unit);
#pragma unroll
      for (int slab = 0; slab < kWarpSlabs; ++slab) {
        weights[slab].accumulate(sums[slab][octet], inputs);
      }
    }
  }
}

KILN_DEVICE void multiply_tile(Sums& sums, const PortableParams& params, const Tile& tile) {
  const u32 base = shared_address(dynamic_shared);
  const u32 own_slabs = base + warp_index() * kWarpSlabs * kSlabStepBytes;
  const TokenRows tokens(params.grouping, tile);
  int stage = 0;  // being filled; the one after it is the oldest
#pragma unroll 1
  for (int step = 0; step < kSteps + kStages - 1; ++step) {
    const bool multiplies = step >= kStages - 1;
    if (multiplies) wait_for_copies<kStages - 2>();
    // Also ends the reading of the stage that is filled next, in this tile or the last.
    __syncthreads();
    if (step < kSteps) {
#pragma unroll
      for (int slab = 0; slab < kWarpSlabs; ++slab) {
        const Slab source{params.weights, tile.expert, min(tile.first_slab + slab, kSlabs - 1)};
        source.copy<false>(own_slabs + stage * kStageBytes + slab * kSlabStepBytes, step);
      }
      tokens.copy(base + stage * kStageBytes + kTokensOffset, params, step);
    }
    commit_copies();
    stage = stage + 1 == kStages ? 0 : stage + 1;
    if (multiplies) {
      multiply_stage(sums, own_slabs + stage * kStageBytes,
                     base + stage * kStageBytes + kTokensOffset, tile.rows);
    }
  }
}

// Gives `store` each finished 8 x 8 matrix: its first row in the tile, its first output, and this
// lane's two values, which are those of output lane / 4 for rows 2 * (lane % 4) and the next.
template <typename Store>
KILN_DEVICE void finish_tile(const Sums& sums, const PortableParams& params, const Tile& tile,
                             Store store) {
  const int g = lane_index() / 4;
  const int q = lane_index() % 4;
  float biases[kWarpSlabs][2];
  float scales[kWarpSlabs][2];
#pragma unroll
  for (int i = 0; i < 2 * kWarpSlabs; ++i) {
    const Slab slab{params.weights, tile.expert, min(tile.first_slab + i / 2, kSlabs - 1)};
    biases[i / 2][i % 2] = bias_of(params.epilogue, tile.expert, slab.source_row(g + i % 2 * 8));
    scales[i / 2][i % 2] = kHasRowScales ? *slab.row_scale(g + i % 2 * 8) : 1.0f;
  }

#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    if (octet * 8 >= tile.rows) break;
    float row_weights[2] = {1.0f, 1.0f};
    if constexpr (kWeighsRows) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = min(octet * 8 + 2 * q + i, tile.rows - 1);
        row_weights[i] = params.grouping.row_weights[tile.first_row + row];
      }
    }
#pragma unroll
    for (int slab = 0; slab < kWarpSlabs; ++slab) {
      float v[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        v[i] = fmaf(sums[slab][octet][i] * scales[slab][i / 2], row_weights[i % 2],
                    biases[slab][i / 2]);
      }
#pragma unroll
      for (int half = 0; half < kSlabOutputs / 8; ++half) {
        store(octet * 8, (tile.first_slab + slab) * kSlabOutputs + half * 8,
              float2{activate(params.epilogue, v[2 * half], v[2]),
                     activate(params.epilogue, v[2 * half + 1], v[3])});
      }
    }
  }
}
