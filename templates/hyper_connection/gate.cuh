// What follows each projection.
#pragma once

#include "hyper_connection/params.h"
#include "residual/arithmetic.cuh"

using namespace kiln::hyper_connection;

KILN_DEVICE float silu(float x) { return x * sigmoid(x); }

KILN_DEVICE void store_inject(const Params& params, i64 token, float4 x) {
  if (params.inject_weight.data == nullptr) return;
  *reinterpret_cast<float4*>(params.inject.at(token)) = {2 * sigmoid(x.x), 2 * sigmoid(x.y),
                                                         2 * sigmoid(x.z), 2 * sigmoid(x.w)};
}

// The tanh takes one special-function instruction for two, and its error is too small for bf16.
KILN_DEVICE float scaled_gate(float logit, float factor) {
  return kIsBf16 ? fmaf(fast_tanh(0.5f * logit), 0.5f * factor, 0.5f * factor)
                 : sigmoid(logit) * factor;
}

// Adds two neighbouring columns of one stream. `factor` is its inverse RMS, over kStreams.
KILN_DEVICE void add_gated(float2& sum, float2 logits, u32 stream, u32 norm_weight,
                           float norm_offset, float factor) {
  const float2 value = unpack(stream), weight = unpack(norm_weight);
  sum.x = fmaf(scaled_gate(logits.x, factor), value.x * (weight.x + norm_offset), sum.x);
  sum.y = fmaf(scaled_gate(logits.y, factor), value.y * (weight.y + norm_offset), sum.y);
}
