// A dense projection, in two passes. Nothing is rounded below fp32.
#pragma once

#include "reference/moe.cuh"

namespace kiln::reference {

constexpr int kInputScaleBlock = 128;

// The first pass: the true values of x.
struct GemmInputParams {
  Index threads = 0;  // one per vector
  const void* x = nullptr;
  int format = kElementFormat;
  Index x_stride = 0;
  int depth = 0;
  const float* scales = nullptr;  // of FP8
  Index scale_row_stride = 0;
  Index scale_block_stride = 0;
  float* values = nullptr;  // [tokens, depth]
};

template <bool kBf16>
KILN_PORTABLE void gemm_input(const GemmInputParams& p, Index thread) {
  const Index token = thread * kVectorLength / p.depth;
  const Index column = thread * kVectorLength % p.depth;
  const Vector<float> stored = load<kBf16>(p.format, p.x, token * p.x_stride + column);
  const float scale =
      p.scales == nullptr
          ? 1
          : p.scales[token * p.scale_row_stride + column / kInputScaleBlock * p.scale_block_stride];
  for (int i = 0; i < kVectorLength; ++i) {
    p.values[thread * kVectorLength + i] = stored.values[i] * scale;
  }
}

// The second, for a range of outputs.
struct GemmOutputParams {
  Index threads = 0;  // one per output and kTileTokens tokens
  Index tokens = 0;
  int first_output = 0;
  int outputs = 0;
  const float* x = nullptr;
  StoredWeights weights;
  Nonlinearity nonlinearity;
  const Bits* element_residual = nullptr;
  const float* float_residual = nullptr;
  Index residual_stride = 0;
  float* out = nullptr;  // [tokens, outputs]
};

template <bool kBf16>
KILN_PORTABLE void gemm_output(const GemmOutputParams& p, Index thread) {
  const Index first_token = thread / p.outputs * kTileTokens;
  const auto column = static_cast<int>(thread % p.outputs);
  TokenTile tile;
  KILN_UNROLL
  for (int i = 0; i < kTileTokens; ++i) {
    if (first_token + i < p.tokens) tile.tokens[i] = static_cast<int>(first_token + i);
  }
  const WeightRow gate_row{0, p.first_output + column, 0};
  const WeightRow up_row{0, p.first_output + column, p.weights.gated ? 1 : 0};
  double gate[kTileTokens] = {};
  double up[kTileTokens] = {};
  project<kBf16>(tile, p.x, p.weights.depth, p.weights, gate_row, gate);
  if (p.weights.gated) project<kBf16>(tile, p.x, p.weights.depth, p.weights, up_row, up);

  for (int i = 0; i < kTileTokens && first_token + i < p.tokens; ++i) {
    double value = apply(p.nonlinearity, gate[i] + bias_of<kBf16>(p.weights, gate_row),
                         up[i] + bias_of<kBf16>(p.weights, up_row));
    const Index place = (first_token + i) * p.residual_stride + column;
    if (p.element_residual != nullptr) value += widen<kBf16>(p.element_residual[place]);
    if (p.float_residual != nullptr) value += p.float_residual[place];
    p.out[(first_token + i) * p.outputs + column] = static_cast<float>(value);
  }
}

}  // namespace kiln::reference
