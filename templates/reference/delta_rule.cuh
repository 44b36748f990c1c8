// The delta rule as it is defined: one token after another, with no chunks.
#pragma once

#include "reference/compare.cuh"
#include "reference/fill.cuh"

namespace kiln::reference {

enum DeltaPass : unsigned char { kDrawStates, kActivate, kRecur, kNormalise, kCompareStates };

struct DeltaRequest {
  int first_token = 0;
  int length = 0;
  int slot = 0;
  bool has_state = false;
  int drafts = 0;
  int accepted = 0;

  [[nodiscard]] KILN_PORTABLE bool is_idle() const { return length == 0 && accepted == 0; }
};

struct DeltaInput {
  const Bits* data = nullptr;
  Strided layout;
};

// The state pool, with its margins and gaps: compact [slots, heads, value_dim, head_dim].
struct DeltaPool {
  Index heads = 0;
  bool is_float = true;
  const int* slots_with_state = nullptr;
  void* initial = nullptr;
  const void* got = nullptr;
  float* expected = nullptr;  // poison where the pool must be
  RowReport* reports = nullptr;
  unsigned long long seed = 0;
};

struct DeltaParams {
  Index threads = 0;
  int heads = 0;
  int value_heads = 0;
  int head_dim = 0;
  int value_dim = 0;
  int conv_taps = 0;
  int draft_tokens = 0;
  double gate_bound = 0;  // 0: softplus
  bool silu_out_gate = false;
  double norm_eps = 0;
  double scale = 0;

  const DeltaRequest* requests = nullptr;  // without the padding ones
  const int* request_of_token = nullptr;   // -1: none
  DeltaInput q, k, v, gate, beta, out_gate;
  // Compact, as the C API shapes them.
  const float* a_log = nullptr;
  const float* gate_bias = nullptr;
  const float* conv_weight = nullptr;
  const float* conv_state = nullptr;
  const float* norm_weight = nullptr;
  const float* drafts = nullptr;
  DeltaPool pool;

  // For each token and value head: the decays, k, v, q and beta. The recurrence replaces v by the
  // update, so that a step then starts with what a draft must hold.
  float* steps = nullptr;
  float* expected = nullptr;  // compact

  [[nodiscard]] KILN_PORTABLE int draft_floats() const { return 2 * head_dim + value_dim; }
  [[nodiscard]] KILN_PORTABLE int step_floats() const { return draft_floats() + head_dim + 1; }
};

KILN_PORTABLE double logistic(double x) { return 1 / (1 + exp(-x)); }

template <bool kBf16>
KILN_PORTABLE double element_of(const DeltaInput& input, Index token, Index head, int column = 0) {
  return widen<kBf16>(input.data[input.layout.offset(token, head) + column]);
}

template <bool kBf16>
KILN_PORTABLE float nearest_element(double value) {
  const Bits inner = narrow<kBf16>(static_cast<float>(value));
  const float near = widen<kBf16>(inner);
  const float far = widen<kBf16>(static_cast<Bits>(inner + 1));
  return fabs(value - near) <= fabs(value - far) ? near : far;
}

// One thread for each element of the pool.
template <bool kBf16>
KILN_PORTABLE void draw_states(const DeltaParams& p, Index thread) {
  const DeltaPool& pool = p.pool;
  const Index matrix = thread / p.head_dim / p.value_dim;
  const bool is_state =
      matrix % pool.heads < p.value_heads && pool.slots_with_state[matrix / pool.heads] != 0;
  float value = is_state ? normal(hash(hash(pool.seed) + thread)) / 4 : reinterpret_bits<float>(-1);
  if (pool.is_float) {
    static_cast<float*>(pool.initial)[thread] = value;
  } else {
    const Bits bits = is_state ? narrow<kBf16>(value) : kPoison;
    static_cast<Bits*>(pool.initial)[thread] = bits;
    if (is_state) value = widen<kBf16>(bits);
  }
  pool.expected[thread] = value;
}

// One head of q, k or v after the convolution. Returns its L2 norm.
template <bool kBf16>
KILN_PORTABLE double convolve_head(const DeltaParams& p, const DeltaInput& input, Index token,
                                   Index head, Index first_channel, float* result) {
  const DeltaRequest& request = p.requests[p.request_of_token[token]];
  const Index channels = Index{2} * p.heads * p.head_dim + Index{p.value_heads} * p.value_dim;
  const int history = p.conv_taps - 1;
  double squares = 0;
  for (int column = 0; column < input.layout.width; ++column) {
    const Index channel = first_channel + head * input.layout.width + column;
    double sum = 0;
    for (int tap = 0; tap < p.conv_taps; ++tap) {
      const Index source = token - history + tap;
      double x = 0;
      if (source >= request.first_token) {
        x = element_of<kBf16>(input, source, head, column);
      } else if (request.has_state) {
        x = p.conv_state[(request.slot * channels + channel) * (history + p.draft_tokens) +
                         request.accepted + history + source - request.first_token];
      }
      sum += x * p.conv_weight[channel * p.conv_taps + tap];
    }
    result[column] = p.conv_taps > 0
                         ? nearest_element<kBf16>(sum * logistic(sum))
                         : static_cast<float>(element_of<kBf16>(input, token, head, column));
    squares += static_cast<double>(result[column]) * result[column];
  }
  return sqrt(squares + 1e-6);
}

// One thread for each token and value head.
template <bool kBf16>
KILN_PORTABLE void activate_step(const DeltaParams& p, Index thread) {
  const Index token = thread / p.value_heads;
  const Index value_head = thread % p.value_heads;
  if (p.request_of_token[token] < 0) return;
  const Index head = value_head / (p.value_heads / p.heads);
  const Index key_channels = Index{p.heads} * p.head_dim;
  float* decays = p.steps + thread * p.step_floats();
  float* k = decays + p.head_dim;
  float* v = k + p.head_dim;
  float* q = v + p.value_dim;

  const double q_norm = convolve_head<kBf16>(p, p.q, token, head, 0, q);
  const double k_norm = convolve_head<kBf16>(p, p.k, token, head, key_channels, k);
  convolve_head<kBf16>(p, p.v, token, value_head, 2 * key_channels, v);
  const double rate = exp(static_cast<double>(p.a_log[value_head]));
  const Index gates = p.gate.layout.width;
  for (int c = 0; c < p.head_dim; ++c) {
    q[c] = static_cast<float>(q[c] / q_norm * p.scale);
    k[c] = static_cast<float>(k[c] / k_norm);
    const int gate = gates == 1 ? 0 : c;
    const double x =
        element_of<kBf16>(p.gate, token, value_head, gate) + p.gate_bias[value_head * gates + gate];
    const double softplus = x > 40 ? x : log1p(exp(x));
    decays[c] = static_cast<float>(
        exp(p.gate_bound > 0 ? -p.gate_bound * logistic(rate * x) : -rate * softplus));
  }
  q[p.head_dim] = static_cast<float>(logistic(element_of<kBf16>(p.beta, token, value_head)));
}

// One thread for each request, value head and value channel, whose rows of the state never meet.
template <int kHeadDim>
KILN_PORTABLE void recur(const DeltaParams& p, Index thread) {
  const Index channel = thread % p.value_dim;
  const Index head = thread / p.value_dim % p.value_heads;
  const DeltaRequest request = p.requests[thread / p.value_dim / p.value_heads];
  if (request.is_idle()) return;
  // The pool's first slot is a margin.
  float* pooled = p.pool.expected +
                  (((request.slot + 1) * p.pool.heads + head) * p.value_dim + channel) * p.head_dim;
  float state[kHeadDim];
  KILN_UNROLL
  for (int c = 0; c < kHeadDim; ++c) state[c] = request.has_state ? pooled[c] : 0;

  for (int i = 0; i < request.accepted; ++i) {
    const float* draft =
        p.drafts +
        ((Index{request.slot} * p.draft_tokens + i) * p.value_heads + head) * p.draft_floats();
    KILN_UNROLL
    for (int c = 0; c < kHeadDim; ++c) {
      state[c] = state[c] * draft[c] + draft[kHeadDim + c] * draft[2 * kHeadDim + channel];
    }
  }
  for (int position = 0;; ++position) {
    if (position == request.length - request.drafts) {
      KILN_UNROLL
      for (int c = 0; c < kHeadDim; ++c) pooled[c] = state[c];
    }
    if (position == request.length) return;
    const Index row = Index{request.first_token + position} * p.value_heads + head;
    float* decays = p.steps + row * p.step_floats();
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
    p.expected[row * p.value_dim + channel] = out;
  }
}

// One thread for each token and value head.
template <bool kBf16>
KILN_PORTABLE void normalise(const DeltaParams& p, Index thread) {
  const Index token = thread / p.value_heads;
  if (p.request_of_token[token] < 0) return;
  float* row = p.expected + thread * p.value_dim;
  double squares = 0;
  for (int c = 0; c < p.value_dim; ++c) squares += static_cast<double>(row[c]) * row[c];
  const double rms = sqrt(squares / p.value_dim + p.norm_eps);
  for (int c = 0; c < p.value_dim; ++c) {
    const double gate = element_of<kBf16>(p.out_gate, token, thread % p.value_heads, c);
    row[c] = static_cast<float>(row[c] / rms * p.norm_weight[c] * logistic(gate) *
                                (p.silu_out_gate ? gate : 1));
  }
}

// One thread for each key channel of each head of the pool. Such a column is a sum of updates, and
// is never small by cancellation, as a row may be.
template <bool kBf16>
KILN_PORTABLE void compare_states(const DeltaParams& p, Index thread) {
  const DeltaPool& pool = p.pool;
  RowReport report;
  double worst = -1;
  double squared_error = 0;
  double squared_norm = 1e-10;
  for (int row = 0; row < p.value_dim; ++row) {
    const Index at = (thread / p.head_dim * p.value_dim + row) * p.head_dim + thread % p.head_dim;
    const float got = pool.is_float ? static_cast<const float*>(pool.got)[at]
                                    : widen<kBf16>(static_cast<const Bits*>(pool.got)[at]);
    const bool is_poison = pool.is_float ? reinterpret_bits<int>(got) == -1
                                         : static_cast<const Bits*>(pool.got)[at] == kPoison;
    const float expected = pool.expected[at];
    if (is_poison && reinterpret_bits<int>(expected) == -1) continue;
    double difference = fabs(static_cast<double>(got) - expected);
    if (!(difference < infinity())) difference = infinity();
    squared_error += difference * difference;
    squared_norm += static_cast<double>(expected) * expected;
    if (difference > worst) {
      worst = difference;
      report = {0, row, got, expected};
    }
  }
  report.error =
      worst < infinity() ? static_cast<float>(sqrt(squared_error / squared_norm)) : infinity();
  pool.reports[thread] = report;
}

}  // namespace kiln::reference
