// Decode steps of either Mamba, and other short requests, token by token. The time goes into
// reading and writing the state, which stays in registers between a request's tokens.
//
// kLanes neighbouring lanes share kRows neighbouring channels, of one head in Mamba-2.
#include "mamba/recurrence.cuh"

constexpr int kVectorValues = kFloatState ? 4 : 8;
constexpr int kVectors = kStateDim / kVectorValues / kLanes;  // of one lane in one row
constexpr int kBlockChannels = kThreads / kLanes * kRows;
constexpr int kBlocksAcross = ceil_div(kChannels, kBlockChannels);
constexpr bool kMamba1 = kHeadDim == 1;
constexpr int kOwnHeads = kMamba1 ? kRows : 1;

using Vector = Floats<kVectorValues>;

KILN_DEVICE int column_of(int vector) {
  return (vector * kLanes + threadIdx.x % kLanes) * kVectorValues;
}

// One token's inputs, as they are stored.
struct Token {
  Pairs<kRows> x, z, dt;
  Pairs<kVectorValues> b[kVectors], c[kVectors];

  KILN_DEVICE Token(const Params& params, int token, int channel) {
    x = Pairs<kRows>::load(row_of(params.x, token) + channel);
    if constexpr (kGate) z = Pairs<kRows>::load(row_of(params.z, token) + channel);
    if constexpr (kMamba1) {
      dt = Pairs<kRows>::load(row_of(params.dt, token) + channel);
    } else {
      dt = {{row_of(params.dt, token)[channel / kHeadDim * params.dt_head_stride]}};
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int column = channel / kGroupChannels * kStateDim + column_of(v);
      b[v] = Pairs<kVectorValues>::load(row_of(params.b, token) + column);
      c[v] = Pairs<kVectorValues>::load(row_of(params.c, token) + column);
    }
  }
};

struct Heads {
  float bias[kOwnHeads], skip[kOwnHeads];
  float rate;                     // Mamba-2's a
  Vector rates[kRows][kVectors];  // Mamba-1's

  KILN_DEVICE Heads(const Params& params, int channel) {
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
      bias[i] = value_or_zero(params.dt_bias, channel / kHeadDim + i);
      skip[i] = value_or_zero(params.skip, channel / kHeadDim + i);
    }
    if constexpr (kMamba1) {
#pragma unroll
      for (int i = 0; i < kRows * kVectors; ++i) {
        const int row = i / kVectors, v = i % kVectors;
        rates[row][v] = Vector::load(params.a + (channel + row) * kStateDim + column_of(v));
      }
    } else {
      rate = params.a[channel / kHeadDim];
    }
  }
};

KILN_DEVICE Pairs<kRows> advance(const Params& params, const Heads& heads, const Token& token,
                                 Vector (&state)[kRows][kVectors]) {
  const Floats<kRows> x = widen(token.x), dt = widen(token.dt);
  Floats<kRows> y;
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const int head = row % kOwnHeads;
    const float step = step_size(dt[head] + heads.bias[head], params.dt_min, params.dt_max);
    float sum = 0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const Vector b = widen(token.b[v]), c = widen(token.c[v]);
#pragma unroll
      for (int i = 0; i < kVectorValues; ++i) {
        const float rate = kMamba1 ? heads.rates[row][v][i] : heads.rate;
        float& value = state[row][v][i];
        value = fmaf(value, fast_exp2(step * kLog2E * rate), step * x[row] * b[i]);
        sum = fmaf(value, c[i], sum);
      }
    }
#pragma unroll
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    y[row] = fmaf(heads.skip[head], x[row], sum);
    if constexpr (kGate) y[row] *= silu(widen(token.z)[row]);
  }
  return narrow(y);
}

// With kOneToken a request is the token of its index, so only its state has to wait for its slot.
template <bool kOneToken>
KILN_DEVICE void serve(const Params& params, int index, int channel) {
  const StateRequest request = load_state_request(params.batch, index);
  const bool is_stepped = request.length() > 0 && request.length() <= params.longest_stepped;
  if (!kOneToken && !is_stepped) return;

  const int first_row = kOneToken ? index : request.begin;
  Token token(params, first_row, channel);
  const Heads heads(params, channel);
  const auto pooled = pooled_state(params, request.slot, channel * kStateDim + column_of(0));
  const auto offset = [](int i) {
    return i / kVectors * kStateDim + i % kVectors * kLanes * kVectorValues;
  };
  Vector state[kRows][kVectors] = {};
  if (is_stepped && request.has_state) {
#pragma unroll
    for (int i = 0; i < kRows * kVectors; ++i) {
      state[i / kVectors][i % kVectors] = pooled.load<kVectorValues>(offset(i));
    }
  }

#pragma unroll 1
  for (int row = first_row;;) {
    const Pairs<kRows> y = advance(params, heads, token, state);
    if (is_stepped && threadIdx.x % kLanes == 0) y.store(row_of(params.out, row) + channel);
    if (kOneToken || ++row == request.end) break;
    token = Token(params, row, channel);
  }

  if (!is_stepped) return;
#pragma unroll
  for (int i = 0; i < kRows * kVectors; ++i) {
    pooled.store(offset(i), state[i / kVectors][i % kVectors]);
  }
}

// Only Mamba-1 has enough weights to gain by loading them early. Without a count of blocks, ptxas
// saves registers there by putting loads behind the first arithmetic.
extern "C" __global__ void __launch_bounds__(kThreads, kMamba1 ? 1 : 0)
    mamba_step(const __grid_constant__ Params params) {
  join_kernel_chain();
  const int channel = blockIdx.x % kBlocksAcross * kBlockChannels + threadIdx.x / kLanes * kRows;
  if (kChannels % kBlockChannels != 0 && channel >= kChannels) return;
  const int index = blockIdx.x / kBlocksAcross;
  if (kMamba1 && params.batch.q_starts == nullptr) {
    serve<true>(params, index, channel);
  } else {
    serve<false>(params, index, channel);
  }
}
