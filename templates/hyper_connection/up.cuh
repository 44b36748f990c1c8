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

  KILN_DEVICE Activations(const Params& params, int first_token) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i64 token = min(first_token + 8 * half, params.tokens - 1);
      const auto* chunks = reinterpret_cast<const uint4*>(params.activations + token * (kRank / 2));
#pragma unroll
      for (int i = 0; i < kRank / 32; ++i) {
        const uint4 bits = chunks[4 * i + lane_index() % 4];
        a[8 * i + half] = bits.x;
        a[8 * i + 2 + half] = bits.y;
        a[8 * i + 4 + half] = bits.z;
        a[8 * i + 6 + half] = bits.w;
      }
#pragma unroll
      for (int s = 0; s < kStreams; ++s) {
        factors[half][s] = params.factors[token * kStreams + s];
      }
    }
  }
};
