// The arguments of the hyper-connection kernels, shared by host and device.
#pragma once

#include "common/tensor_map.h"
#include "residual/rows.h"

namespace kiln::hyper_connection {

using residual::ElementRows;
using residual::Rows;

constexpr int kStreams = 4;
constexpr int kStepColumns = 64;  // of the down projection

// The inject weight follows the down weight as a further MMA tile. In a row of partials its four
// sums do too, and then comes the stream's sum of squares.
constexpr int kExtraOutputs = 8;

// What a block of the thin down projection takes.
constexpr int kThinTokens = 16;
constexpr int kThinOutputs = 16;

// A block of the bulk down projection takes all tokens, so many at a time.
constexpr int kGroupTokens = 8;

// Of rows in shared memory: an odd multiple of 64, so that a quarter warp's two lie in different
// banks.
constexpr int row_pitch(int elements) { return 2 * elements + 64; }

// Of each stage of tokens, beside its two panels: 64 of the norm's weights for each.
constexpr int kStageNormBytes = 2 * kStepColumns * 2;

struct Params {
  ElementRows streams;
  ElementRows y;
  ElementRows out;
  Rows<float> inject;
  const unsigned short* norm_weight;
  // These have an output in the place of each token.
  ElementRows down_weight;
  ElementRows up_weight;
  ElementRows inject_weight;

  float* partials;        // [tokens, streams, splits, rank + kExtraOutputs]
  float* factors;         // [tokens, streams]: the inverse RMS, over kStreams
  unsigned* activations;  // [tokens, rank / 2], pairs in the order of activate.cu

  int tokens;
  int splits;       // blocks that share a stream in the down projection
  int split_steps;  // that each takes
  int groups;       // blocks that share a token in the up projection
  float norm_eps;
};

struct TmaParams {
  TensorMap streams;  // [tokens, streams, hidden]
  TensorMap y;
  TensorMap down_weight;
  TensorMap inject_weight;
  TensorMap up_weight;
  TensorMap activations;
  Params plain;
};

}  // namespace kiln::hyper_connection
