// The arguments of both mHC kernels, shared by host and device.
#pragma once

#include "residual/rows.h"

namespace kiln::mhc {

using residual::ElementRows;
using residual::Rows;

constexpr int kStreams = 4;
constexpr int kLogits = kStreams * (kStreams + 2);  // of pre, post and comb
constexpr int kStepTokens = 8;
constexpr int kScaleColumns = 128;

// One slice's share of a token's sums, in floats: the logits, then the sum of squares and padding.
constexpr int kPartialFloats = kLogits + 4;

// The first kernel's shared memory. A stage has a step's streams and y, then its coefficients.
struct SliceLayout {
  int columns;
  int stages;

  // An odd multiple of 64, so that a quarter warp's two tokens lie in different banks.
  [[nodiscard]] constexpr int token_bytes() const { return 2 * columns | 64; }
  [[nodiscard]] constexpr int row_bytes() const { return kStepTokens * token_bytes(); }
  [[nodiscard]] constexpr int coefficients() const { return (kStreams + 1) * row_bytes(); }
  [[nodiscard]] constexpr int stage_bytes() const {
    return coefficients() + kStepTokens * kLogits * 4;
  }
  // Each warp's partials, for two steps.
  [[nodiscard]] constexpr int bytes() const {
    return stages * stage_bytes() + 2 * (columns / 32) * kStepTokens * kPartialFloats * 4;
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
  int tokens;
  int weight_rows;
  int coefficient_blocks;  // the second kernel's first blocks; the others take a token's row each
  int sinkhorn_rounds;
  float norm_eps;
  float eps;
  bool power_of_two_scales;
};

}  // namespace kiln::mhc
