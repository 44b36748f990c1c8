// Mix for a few tokens, whose time is the weights' way in. Both projections have theirs in
// mma's A registers, and a token in each column of B. A sum may run in any order, so lane
// 4g + q takes chunk q of each piece of 32 columns, for both operands.
#pragma once

#include "common/mma.cuh"
#include "hyper_connection/combine.cuh"
#include "hyper_connection/gate.cuh"

constexpr int kWarps = kThreads / 32;
constexpr int kTokenTiles = kThinTokens / 8;

// The up projection updates the streams. A stream's row of partials has its sums, divided by its
// RMS, and then what that kernel needs to do so.
constexpr int kOutputs = kRank + kExtraOutputs;
constexpr int kFactorPlace = kRank + kStreams;  // the inverse RMS over kStreams; then `inject`

KILN_DEVICE float* partials_of(const Params& params, i64 token, int stream) {
  return params.partials + (token * kStreams + stream) * kOutputs;
}

// `rows` are the lane's chunks of the weight's rows g and g + 8.
KILN_DEVICE void multiply_piece(float* sums, const uint4 (&rows)[2], uint4 token) {
  const u32 a[] = {rows[0].x, rows[1].x, rows[0].y, rows[1].y,
                   rows[0].z, rows[1].z, rows[0].w, rows[1].w};
  const u32 b[] = {token.x, token.y, token.z, token.w};
  mma(sums, a, b);
  mma(sums, a + 4, b + 2);
}

// For each token, a warp's share of a down projection's outputs, and then of its squares.
template <int kTokens>
using WarpSums = float[kTokens][kThinOutputs + 1];

// What a stream's row of partials has at `place`, which is the block's output `row`.
template <int kTokens>
KILN_DEVICE float add_up(const WarpSums<kTokens> (&of_warps)[kWarps], int slot, int row, int place,
                         float inject, float norm_eps) {
  float sum = 0, squares = 0;
#pragma unroll
  for (const auto& of_warp : of_warps) {
    sum += of_warp[slot][row];
    squares += of_warp[slot][kThinOutputs];
  }
  const float factor = inverse_rms<kHidden>(squares, norm_eps) / kStreams;
  return place < kFactorPlace ? sum * factor : place == kFactorPlace ? factor : inject;
}
