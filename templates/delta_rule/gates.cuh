// The pointwise parts of the layer: the decay, the L2 norms and the gated output norm.
#pragma once

#include "common/chunk.cuh"
#include "common/threads.cuh"
#include "delta_rule/request.cuh"

// tanh.approx would save an instruction, but its absolute error is a weak gate's whole decay.
KILN_DEVICE float sigmoid_of_minus_log2(float x) { return fast_reciprocal(1 + fast_exp2(x)); }
KILN_DEVICE float sigmoid(float x) { return sigmoid_of_minus_log2(-kLog2E * x); }

// log2(1 + 2^x), to a small relative error even where it is tiny.
KILN_DEVICE float softplus_log2(float x) {
  const float tail = fast_exp2(-fabsf(x));
  float logarithm;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(logarithm) : "f"(1 + tail));
  const float series = tail * fmaf(tail, -kLog2E / 2, kLog2E);
  return fmaxf(x, 0) + (tail < 0x1p-7f ? series : logarithm);
}

// A head's decay in base 2 is depth * shape(slope * (logit + bias)).
struct Gate {
  float slope;
  float depth;

  KILN_DEVICE Gate(const Params& params, float a_log) {
    const float rate = expf(a_log);
    slope = kBoundedGate ? -kLog2E * rate : kLog2E;
    depth = kBoundedGate ? -kLog2E * params.gate_bound : -rate;
  }

  static KILN_DEVICE float shape(float x) {
    return kBoundedGate ? sigmoid_of_minus_log2(x) : softplus_log2(x);
  }

  KILN_DEVICE float log2_decay(float logit, float bias) const {
    return depth * shape(slope * (logit + bias));
  }
};

KILN_DEVICE float inverse_l2_norm(float sum_of_squares) { return rsqrtf(sum_of_squares + 1e-6f); }

// Over each run of kLanes neighbouring lanes.
template <int kLanes>
KILN_DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// RMSNorm times the activated gate, for a whole warp whose lanes each hold a chunk of some row.
KILN_DEVICE uint4 gated_norm(Chunk row, uint4 gate_bits, uint4 weight_bits, float eps) {
  float squares = 0;
#pragma unroll
  for (const float value : row.values) squares = fmaf(value, value, squares);
  const float inverse_rms =
      rsqrtf(sum_over_lanes<kValueDim / kChunkElements>(squares) / kValueDim + eps);
  const Chunk gate = unpack_chunk(gate_bits);
  const Chunk weight = unpack_chunk(weight_bits);
#pragma unroll
  for (int i = 0; i < kChunkElements; ++i) {
    const float opening = kOutNorm == kSiluGated ? silu(gate.values[i]) : sigmoid(gate.values[i]);
    row.values[i] *= inverse_rms * weight.values[i] * opening;
  }
  return pack_chunk(row);
}

KILN_DEVICE uint4 load_chunk_if(bool condition, const Element* source) {
  return condition ? *reinterpret_cast<const uint4*>(source) : uint4{};
}
