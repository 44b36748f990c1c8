// The arguments of the mHC kernels, shared by host and device.
#pragma once

#include "residual/rows.h"

namespace kiln::mhc {

using residual::ElementRows;
using residual::Rows;

constexpr int kStreams = 4;
constexpr int kLogits = kStreams * (kStreams + 2);  // of pre, post and comb
constexpr int kStepTokens = 8;
constexpr int kScaleColumns = 128;

// One slice's share of a token's sums, in floats: the logits, the streams' squares, a single
// pass's squares of `out`, and padding.
constexpr int kPartialFloats = kLogits + 4;

// The first kernel's shared memory. A stage has a step's streams and y, then its coefficients.
struct SliceLayout {
  int columns;
  int stages;
  int held_steps;  // of `out`

  // An odd multiple of 64, so that a quarter warp's two tokens lie in different banks.
  [[nodiscard]] constexpr int token_bytes() const { return 2 * columns | 64; }
  [[nodiscard]] constexpr int row_bytes() const { return kStepTokens * token_bytes(); }
  [[nodiscard]] constexpr int coefficients() const { return (kStreams + 1) * row_bytes(); }
  [[nodiscard]] constexpr int stage_bytes() const {
    return coefficients() + kStepTokens * kLogits * 4;
  }
  // Each warp's, for two steps.
  [[nodiscard]] constexpr int warp_partials() const { return stages * stage_bytes(); }
  [[nodiscard]] constexpr int held_rows() const {
    return warp_partials() + 2 * (columns / 32) * kStepTokens * kPartialFloats * 4;
  }
  [[nodiscard]] constexpr int held_factors() const {
    return held_rows() + held_steps * kStepTokens * 2 * columns;
  }
  [[nodiscard]] constexpr int bytes() const {
    return held_factors() + held_steps * kStepTokens * 4;
  }
};

struct Params {
  ElementRows streams;
  ElementRows y;
  ElementRows out;
  Rows<unsigned char> out_fp8;
  Rows<float> out_scales;
  Rows<float> pre;
  Rows<float> post;
  Rows<float> comb;
  Rows<float> weight;  // a logit in the place of each token
  const float* scale;
  const float* bias;
  const unsigned short* norm_weight;
  float* partials;  // [tokens, slices, kPartialFloats]
  // Null unless the first kernel normalises `out`.
  float* out_squares;     // [steps, slices, kStepTokens]
  int* first_steps_left;  // [the first kernel's blocks]: from which it did not
  int tokens;
  int weight_rows;
  int coefficient_blocks;  // the second kernel's first blocks
  int sinkhorn_rounds;
  float norm_eps;
  float eps;
  bool power_of_two_scales;
};

}  // namespace kiln::mhc
