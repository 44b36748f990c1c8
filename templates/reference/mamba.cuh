// Both Mambas by their recurrence, token after token.
#pragma once

#include "reference/state_pool.cuh"

namespace kiln::reference {

struct MambaParams {
  Index threads = 0;  // one per sequence and channel
  const Sequence* sequences = nullptr;
  Index channels = 0;
  Index head_dim = 0;
  Index group_channels = 0;
  InputRows x, dt, b, c;
  InputRows z;  // its data may be null
  Index dt_head_stride = 0;
  const float* a = nullptr;
  const float* dt_bias = nullptr;  // may be null
  const float* skip = nullptr;     // may be null
  float dt_min = 0;
  float dt_max = 0;  // 0: none
  float* state = nullptr;
  Index slot_stride = 0;
  float* out = nullptr;         // [tokens, channels]
  float* term_sizes = nullptr;  // the same: see CompareParams
  float term_share = 0;         // scales them
};

template <bool kBf16>
KILN_PORTABLE float mamba_step(const MambaParams& p, Index token, Index head) {
  const float logit =
      p.dt.at<kBf16>(token, head * p.dt_head_stride) + (p.dt_bias != nullptr ? p.dt_bias[head] : 0);
  const float step = fmaxf(logit > 30 ? logit : log1pf(expf(logit)), p.dt_min);
  return p.dt_max > 0 ? fminf(step, p.dt_max) : step;
}

template <bool kBf16, int kValues, bool kDecayPerValue>
KILN_PORTABLE void scan_mamba(const MambaParams& p, Index thread) {
  const Sequence sequence = p.sequences[thread / p.channels];
  const Index channel = thread % p.channels;
  const Index head = channel / p.head_dim;
  const Index group_column = channel / p.group_channels * kValues;
  if (sequence.begin == sequence.end) return;
  float* pooled = p.state + sequence.slot * p.slot_stride + channel * kValues;

  float state[kValues];
  KILN_UNROLL
  for (int n = 0; n < kValues; ++n) state[n] = sequence.has_state ? pooled[n] : 0;
  for (Index token = sequence.begin; token < sequence.end; ++token) {
    const float step = mamba_step<kBf16>(p, token, head);
    const float x = p.x.at<kBf16>(token, channel);
    float y = p.skip != nullptr ? p.skip[head] * x : 0;
    float squared_terms = y * y;
    // What the state loses, since a decay near 1 has few digits that count.
    float loss = kDecayPerValue ? 0 : expm1f(step * p.a[head]);
    KILN_UNROLL
    for (int first = 0; first < kValues; first += kVectorLength) {
      const Vector<float> b = load<kBf16>(p.b.data + token * p.b.stride + group_column + first);
      const Vector<float> c = load<kBf16>(p.c.data + token * p.c.stride + group_column + first);
      KILN_UNROLL
      for (int i = 0; i < kVectorLength; ++i) {
        if (kDecayPerValue) loss = expm1f(step * p.a[channel * kValues + first + i]);
        float& value = state[first + i];
        value = fmaf(value, loss, value) + step * x * b.values[i];
        const float term = value * c.values[i];
        y += term;
        squared_terms += term * term;
      }
    }
    float gate = 1;
    if (p.z.data != nullptr) {
      const float z = p.z.at<kBf16>(token, channel);
      gate = z / (1 + expf(-z));
    }
    p.out[token * p.channels + channel] = y * gate;
    p.term_sizes[token * p.channels + channel] = p.term_share * sqrtf(squared_terms) * gate;
  }
  KILN_UNROLL
  for (int n = 0; n < kValues; ++n) pooled[n] = state[n];
}

struct MambaNormParams {
  Index threads = 0;  // one per token and group
  float* out = nullptr;
  float* term_sizes = nullptr;
  Index groups = 0;
  Index width = 0;
  const float* weight = nullptr;
  float eps = 0;
};

KILN_PORTABLE void normalize_mamba(const MambaNormParams& p, Index thread) {
  float* row = p.out + thread * p.width;
  if (reinterpret_bits<int>(row[0]) == -1) return;  // poison: the token is of no sequence
  double squares = 0;
  for (Index i = 0; i < p.width; ++i) squares += double{row[i]} * row[i];
  const double rms = sqrt(squares / static_cast<double>(p.width) + p.eps);
  for (Index i = 0; i < p.width; ++i) {
    const auto factor = static_cast<float>(p.weight[thread % p.groups * p.width + i] / rms);
    row[i] *= factor;
    p.term_sizes[thread * p.width + i] *= factor;
  }
}

}  // namespace kiln::reference
