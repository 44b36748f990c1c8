// The up projection, with the gates and the mean over the streams as its epilogue. A tile of tokens
// keeps its activations in registers, and a block takes a share of the columns.
#pragma once

#include "hyper_connection/gate.cuh"
#include "hyper_connection/tile.cuh"

constexpr int kPanels = kRank / kPanelElements;

// The blocks of a tile take steps in turn. They start from the back, where L2 still holds what the
// down projection read last.
template <int kStepWidth>
struct UpTask {
  int groups;
  int last_step;  // of the whole row
  int steps;
  int first_token;

  KILN_DEVICE explicit UpTask(const Params& params)
      : groups(params.groups),
        last_step(kHidden / kStepWidth - 1 - blockIdx.x % groups),
        steps(last_step / groups + 1),
        first_token(blockIdx.x / groups * kTileTokens) {}

  KILN_DEVICE int column(int step) const { return (last_step - step * groups) * kStepWidth; }
  KILN_DEVICE int token(int half) const { return first_token + accumulator_row() + 8 * half; }
};

struct Activations {
  u32 a[kRank / 4];
  float factors[2][kStreams];

  // Without `a`, which comes by set().
  KILN_DEVICE Activations(const Params& params, int first_token) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i64 token = min(first_token + 8 * half, params.tokens - 1);
      const float4 four = reinterpret_cast<const float4*>(params.factors)[token];
      memcpy(factors[half], &four, sizeof four);
    }
  }

  // `bits` is the lane's chunk of 32 activations of one of its tokens.
  KILN_DEVICE void set(int piece, int half, uint4 bits) {
    a[8 * piece + half] = bits.x;
    a[8 * piece + 2 + half] = bits.y;
    a[8 * piece + 4 + half] = bits.z;
    a[8 * piece + 6 + half] = bits.w;
  }
};
