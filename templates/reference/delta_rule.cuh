// The delta rule as it is defined: one token after another, with no chunks.
#pragma once

#include "reference/state_pool.cuh"

namespace kiln::reference {

enum DeltaPass : unsigned char {
  kSkew,
  kActivate,
  kAdvanceWindows,
  kRecur,
  kKeepDrafts,
  kNormalise,
  kCompareColumns
};

struct DeltaRequest : Sequence {
  int drafts = 0;
  int accepted = 0;

  [[nodiscard]] KILN_PORTABLE bool is_idle() const { return begin == end && accepted == 0; }
  [[nodiscard]] KILN_PORTABLE int first_draft() const { return end - drafts; }
};

// The first three axes of a tensor. A fourth is contiguous.
template <typename T>
struct DeltaArray {
  T* data = nullptr;
  Index outer = 0;
  Index middle = 0;
  Index inner = 0;

  [[nodiscard]] KILN_PORTABLE T* at(Index i, Index j = 0, Index k = 0) const {
    return data + i * outer + j * middle + k * inner;
  }
};

struct DeltaParams {
  Index threads = 0;
  DeltaPass pass = kSkew;
  int heads = 0;
  int value_heads = 0;
  int head_dim = 0;
  int value_dim = 0;
  int conv_taps = 0;
  bool float_state = true;
  double gate_bound = 0;  // 0: softplus
  bool silu_out_gate = false;
  double norm_eps = 0;
  double scale = 0;
  float beta_shift = 0;  // these two are for kSkew
  float key_lead = 0;

  const DeltaRequest* requests = nullptr;  // without the padding ones
  const int* request_of_token = nullptr;   // -1: none
  // As the C API shapes them. The last axis of a gate with one decay for each head has stride 0.
  DeltaArray<Bits> q, k, v, gate, beta, out_gate;
  DeltaArray<const float> a_log, gate_bias, conv_weight, norm_weight;
  // What a run should leave. The pools start as what it finds.
  DeltaArray<float> out, state, conv_state, drafts;

  // For each token and value head: the decays, k, v, q and beta. The recurrence replaces v by the
  // update, so that a step then starts with what a draft must hold.
  float* steps = nullptr;

  const void* got_state = nullptr;  // these two are for kCompareColumns
  float* column_errors = nullptr;

  [[nodiscard]] KILN_PORTABLE int draft_floats() const { return 2 * head_dim + value_dim; }
  [[nodiscard]] KILN_PORTABLE int step_floats() const { return draft_floats() + head_dim + 1; }
  [[nodiscard]] KILN_PORTABLE float* step(Index token, Index value_head) const {
    return steps + (token * value_heads + value_head) * step_floats();
  }
  [[nodiscard]] KILN_PORTABLE Index key_channels() const { return Index{heads} * head_dim; }
  [[nodiscard]] KILN_PORTABLE Index channels() const {
    return 2 * key_channels() + Index{value_heads} * value_dim;
  }
};

KILN_PORTABLE double logistic(double x) { return 1 / (1 + exp(-x)); }

// Ties go to the even one.
template <bool kBf16>
KILN_PORTABLE float nearest_element(double value) {
  const Bits inner = narrow<kBf16>(static_cast<float>(value));
  const float near = widen<kBf16>(inner);
  const float far = widen<kBf16>(static_cast<Bits>(inner + 1));
  const double lead = fabs(value - far) - fabs(value - near);
  return lead > 0 || (lead == 0 && inner % 2 == 0) ? near : far;
}

// Moves random inputs towards a workload's extremes. One thread for each token and value head.
template <bool kBf16>
KILN_PORTABLE void skew_inputs(const DeltaParams& p, Index thread) {
  const Index token = thread / p.value_heads;
  const Index head = thread % p.value_heads;
  if (p.request_of_token[token] < 0) return;
  Bits& beta = *p.beta.at(token, head);
  beta = narrow<kBf16>(widen<kBf16>(beta) + p.beta_shift);
  if (p.key_lead != 0 && head < p.heads) *p.k.at(token, head) = narrow<kBf16>(p.key_lead);
}

// A channel of q, k and v side by side. Tokens before the request's first come from its window.
template <bool kBf16>
KILN_PORTABLE float input_of(const DeltaParams& p, const DeltaRequest& request, Index token,
                             Index channel) {
  if (token < request.begin) {
    const Index entry = request.accepted + p.conv_taps - 1 + token - request.begin;
    return request.has_state ? *p.conv_state.at(request.slot, channel, entry) : 0;
  }
  const Index value = channel - 2 * p.key_channels();
  if (value >= 0) return widen<kBf16>(*p.v.at(token, value / p.value_dim, value % p.value_dim));
  const DeltaArray<Bits>& input = channel < p.key_channels() ? p.q : p.k;
  return widen<kBf16>(*input.at(token, channel / p.head_dim % p.heads, channel % p.head_dim));
}

// `count` channels after the convolution. Returns their L2 norm.
template <bool kBf16>
KILN_PORTABLE double convolve_run(const DeltaParams& p, Index token, Index first_channel, int count,
                                  float* result) {
  const DeltaRequest& request = p.requests[p.request_of_token[token]];
  double squares = 0;
  for (int i = 0; i < count; ++i) {
    const Index channel = first_channel + i;
    double sum = 0;
    for (int tap = 0; tap < p.conv_taps; ++tap) {
      const double x = input_of<kBf16>(p, request, token - (p.conv_taps - 1) + tap, channel);
      sum += x * *p.conv_weight.at(channel, tap);
    }
    result[i] = p.conv_taps > 0 ? nearest_element<kBf16>(sum * logistic(sum))
                                : input_of<kBf16>(p, request, token, channel);
    squares += static_cast<double>(result[i]) * result[i];
  }
  return sqrt(squares + 1e-6);
}

// One thread for each token and value head.
template <bool kBf16>
KILN_PORTABLE void activate_step(const DeltaParams& p, Index thread) {
  const Index token = thread / p.value_heads;
  const Index head = thread % p.value_heads;
  if (p.request_of_token[token] < 0) return;
  float* decays = p.step(token, head);
  float* k = decays + p.head_dim;
  float* v = k + p.head_dim;
  float* q = v + p.value_dim;

  const Index first = head / (p.value_heads / p.heads) * p.head_dim;
  const double q_norm = convolve_run<kBf16>(p, token, first, p.head_dim, q);
  const double k_norm = convolve_run<kBf16>(p, token, p.key_channels() + first, p.head_dim, k);
  convolve_run<kBf16>(p, token, 2 * p.key_channels() + head * p.value_dim, p.value_dim, v);
  const double rate = exp(static_cast<double>(*p.a_log.at(head)));
  for (int c = 0; c < p.head_dim; ++c) {
    q[c] = static_cast<float>(q[c] / q_norm * p.scale);
    k[c] = static_cast<float>(k[c] / k_norm);
    const double logit = widen<kBf16>(*p.gate.at(token, head, c));
    const double x = logit + *p.gate_bias.at(head, c);
    const double softplus = x > 40 ? x : log1p(exp(x));
    decays[c] = static_cast<float>(
        exp(p.gate_bound > 0 ? -p.gate_bound * logistic(rate * x) : -rate * softplus));
  }
  q[p.head_dim] = static_cast<float>(logistic(widen<kBf16>(*p.beta.at(token, head))));
}

// One thread for each request and channel. An entry never comes from one before it.
template <bool kBf16>
KILN_PORTABLE void advance_window(const DeltaParams& p, Index thread) {
  const DeltaRequest& request = p.requests[thread / p.channels()];
  const Index channel = thread % p.channels();
  if (request.is_idle()) return;
  const int first = request.first_draft() - (p.conv_taps - 1);
  for (int token = first; token < request.end; ++token) {
    *p.conv_state.at(request.slot, channel, token - first) =
        input_of<kBf16>(p, request, token, channel);
  }
}

// One thread for each request, value head and value channel, whose rows of the state never meet.
template <bool kBf16, int kHeadDim>
KILN_PORTABLE void recur(const DeltaParams& p, Index thread) {
  const Index channel = thread % p.value_dim;
  const Index head = thread / p.value_dim % p.value_heads;
  const DeltaRequest request = p.requests[thread / p.value_dim / p.value_heads];
  if (request.is_idle()) return;
  float* pooled = p.state.at(request.slot, head, channel);
  float state[kHeadDim];
  KILN_UNROLL
  for (int c = 0; c < kHeadDim; ++c) state[c] = request.has_state ? pooled[c] : 0;

  // A request that only accepts drafts must match to the bit, so these roundings are spelled out.
  for (int i = 0; i < request.accepted; ++i) {
    const float* draft = p.drafts.at(request.slot, i, head);
    KILN_UNROLL
    for (int c = 0; c < kHeadDim; ++c) {
      state[c] = fmaf(draft[kHeadDim + c], draft[2 * kHeadDim + channel], state[c] * draft[c]);
    }
  }
  for (int token = request.begin;; ++token) {
    if (token == request.first_draft()) {
      KILN_UNROLL
      for (int c = 0; c < kHeadDim; ++c) pooled[c] = state[c];
    }
    if (token == request.end) break;
    float* decays = p.step(token, head);
    const float* k = decays + kHeadDim;
    float& value = decays[2 * kHeadDim + channel];
    const float* q = k + kHeadDim + p.value_dim;

    float predicted = 0;
    KILN_UNROLL
    for (int c = 0; c < kHeadDim; ++c) {
      state[c] *= decays[c];
      predicted += state[c] * k[c];
    }
    const float update = q[kHeadDim] * (value - predicted);
    float out = 0;
    KILN_UNROLL
    for (int c = 0; c < kHeadDim; ++c) {
      state[c] += k[c] * update;
      out += state[c] * q[c];
    }
    value = update;
    *p.out.at(token, head, channel) = out;
  }
  if (p.float_state || request.begin < request.end) return;
  for (int c = 0; c < p.head_dim; ++c) pooled[c] = nearest_element<kBf16>(pooled[c]);
}

// One thread for each request and value head.
KILN_PORTABLE void keep_drafts(const DeltaParams& p, Index thread) {
  const DeltaRequest& request = p.requests[thread / p.value_heads];
  const Index head = thread % p.value_heads;
  for (int i = 0; i < request.drafts; ++i) {
    const float* step = p.step(request.first_draft() + i, head);
    for (int c = 0; c < p.draft_floats(); ++c) p.drafts.at(request.slot, i, head)[c] = step[c];
  }
}

// One thread for each token and value head.
template <bool kBf16>
KILN_PORTABLE void normalise(const DeltaParams& p, Index thread) {
  const Index token = thread / p.value_heads;
  const Index head = thread % p.value_heads;
  if (p.request_of_token[token] < 0) return;
  float* row = p.out.at(token, head);
  double squares = 0;
  for (int c = 0; c < p.value_dim; ++c) squares += static_cast<double>(row[c]) * row[c];
  const double rms = sqrt(squares / p.value_dim + p.norm_eps);
  for (int c = 0; c < p.value_dim; ++c) {
    const double gate = widen<kBf16>(*p.out_gate.at(token, head, c));
    row[c] = static_cast<float>(row[c] / rms * *p.norm_weight.at(c) * logistic(gate) *
                                (p.silu_out_gate ? gate : 1));
  }
}

// One thread for each request, value head and key channel, whose relative L2 error it finds. Each
// column has a decay of its own, and one that decays fast would vanish beside the others.
template <bool kBf16>
KILN_PORTABLE void compare_column(const DeltaParams& p, Index thread) {
  const DeltaRequest& request = p.requests[thread / p.head_dim / p.value_heads];
  double squared_error = 0;
  double squared_norm = 1e-10;
  for (int row = 0; row < p.value_dim && !request.is_idle(); ++row) {
    const float* expected =
        p.state.at(request.slot, thread / p.head_dim % p.value_heads, row) + thread % p.head_dim;
    const Index offset = expected - p.state.data;
    const double got = p.float_state ? static_cast<const float*>(p.got_state)[offset]
                                     : widen<kBf16>(static_cast<const Bits*>(p.got_state)[offset]);
    squared_error += (got - *expected) * (got - *expected);
    squared_norm += static_cast<double>(*expected) * *expected;
  }
  const double error = sqrt(squared_error / squared_norm);
  p.column_errors[thread] = error < infinity() ? static_cast<float>(error) : infinity();
}

}  // namespace kiln::reference
