// A warp's 32 columns of the float32 weight, in all four streams, held in registers for good.
//
// Each value is split into an element and a remainder, which keeps 16 bits or more. The 24 logits
// then fill three 16-row A operands exactly: rows 0 to 7 are elements and 8 to 15 their remainders.
// The B operand has a token in each column. A sum may run in any order, so lane 4g + q takes
// columns 8q to 8q + 7 for both, and its 16-byte chunk of token g is two steps' B registers.
#pragma once

#include "common/mma.cuh"
#include "mhc/params.h"
#include "residual/arithmetic.cuh"
#include "residual/team.cuh"

using namespace kiln::mhc;

constexpr int kLogitTiles = kLogits / 8;
constexpr float kRemainderScale = 2048;  // lifts fp16 remainders out of the subnormals

struct Projection {
  u32 operands[kStreams][kLogitTiles][8];

  KILN_DEVICE Projection(const Params& params, int column) {
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
#pragma unroll
      for (int tile = 0; tile < kLogitTiles; ++tile) {
        const int logit = 8 * tile + lane_index() / 4;
        const Chunk weights = load_floats_if(logit < params.weight_rows && column < kHidden,
                                             params.weight.at(logit) + stream * kHidden + column);
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          const float low = weights.values[2 * pair], high = weights.values[2 * pair + 1];
          const u32 elements = pack(low, high);
          const float2 rounded = unpack(elements);
          operands[stream][tile][2 * pair] = elements;
          operands[stream][tile][2 * pair + 1] =
              pack((low - rounded.x) * kRemainderScale, (high - rounded.y) * kRemainderScale);
        }
      }
    }
  }
};

// A warp's sums for the tokens of one step.
struct StepSums {
  float logits[kLogitTiles][4] = {};
  float squares = 0;

  KILN_DEVICE void add(const Projection& projection, int stream, uint4 bits) {
    const u32 b[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int step = 0; step < 2; ++step) {
#pragma unroll
      for (int tile = 0; tile < kLogitTiles; ++tile) {
        mma(logits[tile], projection.operands[stream][tile] + 4 * step, b + 2 * step);
      }
    }
    add_dot(squares, unpack_chunk(bits), unpack_chunk(bits));
  }

  KILN_DEVICE void store(float (*partials)[kPartialFloats]) {
    const int g = lane_index() / 4, q = lane_index() % 4;
#pragma unroll
    for (int tile = 0; tile < kLogitTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        partials[2 * q + i][8 * tile + g] =
            fmaf(logits[tile][2 + i], 1 / kRemainderScale, logits[tile][i]);
      }
    }
    squares += __shfl_xor_sync(kAllLanes, squares, 1);
    squares += __shfl_xor_sync(kAllLanes, squares, 2);
    partials[g][kLogits + q] = squares;
  }
};
