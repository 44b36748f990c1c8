// What follows each projection.
#pragma once

#include "hyper_connection/params.h"
#include "residual/arithmetic.cuh"

using namespace kiln::hyper_connection;

// In bf16 a gate comes from the tanh of half its logit: one special-function instruction for two,
// with an error too small to show. Halving the activations halves the logits.
KILN_DEVICE u32 activate_pair(float low, float high) {
  constexpr float kScale = kIsBf16 ? 0.5f : 1;
  return pack(kScale * low * sigmoid(low), kScale * high * sigmoid(high));
}

KILN_DEVICE void store_inject(const Params& params, i64 token, float4 x) {
  if (params.inject_weight.data == nullptr) return;
  *reinterpret_cast<float4*>(params.inject.at(token)) = {2 * sigmoid(x.x), 2 * sigmoid(x.y),
                                                         2 * sigmoid(x.z), 2 * sigmoid(x.w)};
}

KILN_DEVICE float scaled_gate(float logit, float factor) {
  return kIsBf16 ? fmaf(fast_tanh(logit), 0.5f * factor, 0.5f * factor) : sigmoid(logit) * factor;
}

// Adds two neighbouring columns of one stream. `factor` is its inverse RMS, over kStreams.
KILN_DEVICE void add_gated(float2& sum, float2 logits, u32 stream, u32 norm_weight, float factor) {
  const float2 value = unpack(stream), weight = unpack(norm_weight);
  const auto weighed = [](float x, float w) { return kZeroCentered ? fmaf(x, w, x) : x * w; };
  sum.x = fmaf(scaled_gate(logits.x, factor), weighed(value.x, weight.x), sum.x);
  sum.y = fmaf(scaled_gate(logits.y, factor), weighed(value.y, weight.y), sum.y);
}
