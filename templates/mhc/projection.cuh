// A warp's 32 columns of the float32 weight, in all four streams, held in registers for good.
// The 24 logits are three tiles, and the rows that they multiply are eight tokens.
#pragma once

#include "common/memory.cuh"
#include "mhc/params.h"
#include "residual/split_product.cuh"

using namespace kiln::mhc;

constexpr int kLogitTiles = kLogits / 8;

struct Projection {
  SplitWeights operands[kStreams][kLogitTiles];

  KILN_DEVICE Projection(const Params& params, int column) {
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
#pragma unroll
      for (int tile = 0; tile < kLogitTiles; ++tile) {
        const int logit = 8 * tile + lane_index() / 4;
        const Chunk weights = load_floats_if(logit < params.weight_rows && column < kHidden,
                                             params.weight.at(logit) + stream * kHidden + column);
        operands[stream][tile] = SplitWeights(weights);
      }
    }
  }
};

// A warp's sums for the tokens of one step.
struct StepSums {
  SplitSums logits[kLogitTiles];
  float squares = 0;
  float out_squares = 0;

  KILN_DEVICE void add(const Projection& projection, int stream, uint4 bits) {
#pragma unroll
    for (int tile = 0; tile < kLogitTiles; ++tile) {
      logits[tile].add(projection.operands[stream][tile], bits);
    }
    add_dot(squares, unpack_chunk(bits), unpack_chunk(bits));
  }

  KILN_DEVICE void store(float (*partials)[kPartialFloats]) {
    const int g = lane_index() / 4, q = lane_index() % 4;
#pragma unroll
    for (int tile = 0; tile < kLogitTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 2; ++i) partials[2 * q + i][8 * tile + g] = logits[tile].total(i);
    }
    const float of_streams = sum_lanes<1, 4>(squares);
    const float of_out = kNormSteps > 0 ? sum_lanes<1, 4>(out_squares) : 0;
    partials[g][kLogits + q] = q == 0 ? of_streams : of_out;
  }
};
