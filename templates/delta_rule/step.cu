// The recurrence token by token, for decodes and speculative steps. A block holds one value head's
// state in registers, so the pool is read and written once, and that traffic is all its time.
//
// A draft waits in the pool as its decays, key and update: all that it did to the state. Accepting
// it repeats the same two operations on each number, and so gives the same bits.
#include "common/memory.cuh"
#include "delta_rule/channels.cuh"
#include "delta_rule/pooled_state.cuh"

constexpr int kRowLanes = 8;
constexpr int kRows = kValueDim * kRowLanes / kThreads;  // of one thread
constexpr int kRowShare = kHeadDim / kRowLanes;          // key channels of one thread
constexpr int kChannels = 2 * kHeadDim + kValueDim;
constexpr int kStagedTokens = 1 + kDraftTokens;
constexpr int kRowStep = kThreads / kRowLanes;
static_assert(kRows * kThreads == kValueDim * kRowLanes);

struct alignas(16) StagedToken {
  float channels[kChannels];  // q, k and v
  float decays[kHeadDim];
  float out[kValueDim];
  float beta;
};
static_assert(kStagedTokens * sizeof(StagedToken) <= kSharedBytes);

KILN_DEVICE int state_row(int i) { return threadIdx.x / kRowLanes + i * kRowStep; }
KILN_DEVICE int key_channel(int i) { return i * kRowLanes + threadIdx.x % kRowLanes * 4; }

// A thread's share of a vector over the key channels.
struct KeyVector {
  float values[kRowShare];

  KILN_DEVICE explicit KeyVector(const float* whole) {
#pragma unroll
    for (int i = 0; i < kRowShare; i += 4) {
      *reinterpret_cast<float4*>(values + i) =
          *reinterpret_cast<const float4*>(whole + key_channel(i));
    }
  }

  KILN_DEVICE void store(float* whole) const {
#pragma unroll
    for (int i = 0; i < kRowShare; i += 4) {
      *reinterpret_cast<float4*>(whole + key_channel(i)) = {values[i], values[i + 1], values[i + 2],
                                                            values[i + 3]};
    }
  }

  KILN_DEVICE float dot(const float* share) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kRowShare; ++i) sum = fmaf(values[i], share[i], sum);
    return sum_over_lanes<kRowLanes>(sum);
  }

  KILN_DEVICE float inverse_norm() const { return inverse_l2_norm(dot(values)); }
};

struct State {
  float rows[kRows][kRowShare] = {};

  KILN_DEVICE void load(const PooledState& pooled) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < kRowShare; i += 4) {
        pooled.load_streaming(rows[r] + i, r * kRowStep, i * kRowLanes);
      }
    }
  }

  KILN_DEVICE void store(const PooledState& pooled) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < kRowShare; i += 4) {
        pooled.store_streaming(rows[r] + i, r * kRowStep, i * kRowLanes);
      }
    }
  }

  // The intrinsic is never fused with the addition that follows.
  KILN_DEVICE void decay(const KeyVector& decays) {
#pragma unroll
    for (auto& row : rows) {
#pragma unroll
      for (int i = 0; i < kRowShare; ++i) row[i] = __fmul_rn(row[i], decays.values[i]);
    }
  }

  KILN_DEVICE void add(int r, const KeyVector& key, float update) {
#pragma unroll
    for (int i = 0; i < kRowShare; ++i) rows[r][i] = fmaf(key.values[i], update, rows[r][i]);
  }
};

struct Draft {
  float* decays;

  KILN_DEVICE Draft(const Params& params, const Share& share, int draft)
      : decays(at(params.drafts, share.request.slot, draft, share.value_head)) {}

  KILN_DEVICE float* key() const { return decays + kHeadDim; }
  KILN_DEVICE float* updates() const { return decays + 2 * kHeadDim; }
};

KILN_DEVICE void accept(State& state, const Draft& draft) {
  const KeyVector key(draft.key());
  state.decay(KeyVector(draft.decays));
#pragma unroll
  for (int r = 0; r < kRows; ++r) state.add(r, key, draft.updates()[state_row(r)]);
}

// Where `is_draft`, it also writes `draft`.
KILN_DEVICE void take_token(State& state, StagedToken& token, float scale, bool is_draft,
                            const Draft& draft) {
  const KeyVector decays(token.decays);
  if (is_draft && fresh_thread_index() < kRowLanes) decays.store(draft.decays);
  state.decay(decays);

  KeyVector key(token.channels + kHeadDim);
  const float inverse_norm = key.inverse_norm();
#pragma unroll
  for (float& value : key.values) value *= inverse_norm;
  if (is_draft && fresh_thread_index() < kRowLanes) key.store(draft.key());
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const float value = token.channels[2 * kHeadDim + state_row(r)];
    const float update = token.beta * (value - key.dot(state.rows[r]));
    if (is_draft && threadIdx.x % kRowLanes == 0) draft.updates()[state_row(r)] = update;
    state.add(r, key, update);
  }

  const KeyVector query(token.channels);
  const float factor = scale * query.inverse_norm();
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const float out = factor * query.dot(state.rows[r]);
    if (threadIdx.x % kRowLanes == 0) token.out[state_row(r)] = out;
  }
}

// What a thread stages of some tokens is all loaded before any of it is used, since under the
// states' traffic each round trip takes microseconds.
struct ChannelInputs {
  int c;
  Element inputs[kHistory + kStagedTokens];
  Element weights[kHistory + 1];

  KILN_DEVICE void load(const Params& params, const Share& share, int first, int own_channel) {
    c = own_channel;
    const Channel channel(params, share, min(c, kChannels - 1));
#pragma unroll
    for (int i = 0; i < kHistory + kStagedTokens; ++i) {
      inputs[i] = channel.input(params, share.request, first - kHistory + i);
    }
#pragma unroll
    for (int tap = 0; tap < kConvTaps; ++tap) weights[tap] = channel.weight(params, tap);
  }

  KILN_DEVICE void stage(StagedToken* staged) const {
    if (c >= kChannels) return;
#pragma unroll
    for (int t = 0; t < kStagedTokens; ++t) {
      float value = to_float(inputs[t]);
      if constexpr (kConvTaps > 0) {
        const float sum = convolve([&](int tap) { return to_float(inputs[t + tap]); },
                                   [&](int tap) { return to_float(weights[tap]); });
        // Rounded as in the chunk kernel, and as by a convolution that runs on its own.
        value = unpack(pack(sum, 0)).x;
      }
      staged[t].channels[c] = value;
    }
  }
};

// The block's last threads have the fewest channels, so they take the gates.
struct GateInputs {
  static_assert(kThreads >= kHeadDim);

  int c = fresh_thread_index() - (kThreads - kHeadDim);
  float a_log, bias;
  Element logits[kStagedTokens], betas[kStagedTokens];

  KILN_DEVICE GateInputs(const Params& params, const Share& share, int first) {
    const int column = kHeadDecay ? 0 : max(c, 0);
    a_log = params.a_log[share.value_head];
    bias = at(params.gate_bias, share.value_head)[column];
#pragma unroll
    for (int t = 0; t < kStagedTokens; ++t) {
      const bool exists = first + t < share.request.length;
      const int token = share.request.first_token + first + t;
      logits[t] = exists ? at(params.gate, token, share.value_head)[column] : 0;
      betas[t] = exists ? *at(params.beta, token, share.value_head) : 0;
    }
  }

  KILN_DEVICE void stage(StagedToken* staged, const Params& params) const {
    if (c < 0) return;
    const Gate gate(params, a_log);
#pragma unroll
    for (int t = 0; t < kStagedTokens; ++t) {
      staged[t].decays[c] = fast_exp2(gate.log2_decay(to_float(logits[t]), bias));
      if (c == 0) staged[t].beta = sigmoid(to_float(betas[t]));
    }
  }
};

KILN_DEVICE void stage_tokens(StagedToken* staged, const Params& params, const Share& share,
                              int first) {
  ChannelInputs channels[ceil_div(kChannels, kThreads)];
#pragma unroll
  for (int i = 0; i < ceil_div(kChannels, kThreads); ++i) {
    channels[i].load(params, share, first, i * kThreads + fresh_thread_index());
  }
  const GateInputs gates(params, share, first);
#pragma unroll
  for (const ChannelInputs& channel : channels) channel.stage(staged);
  gates.stage(staged, params);
}

// A chunk of one staged token's output. What its norm needs is fetched ahead.
struct OutputChunk {
  static constexpr int kLanes = kValueDim / kChunkElements;
  static_assert(kStagedTokens * kLanes <= kThreads);

  int t = min(fresh_thread_index() / kLanes, kStagedTokens);
  int column = fresh_thread_index() % kLanes * kChunkElements;
  int token;
  bool exists;

  KILN_DEVICE OutputChunk(const Params& params, const Share& share, int first)
      : token(share.request.first_token + first + t),
        exists(t < kStagedTokens && first + t < share.request.length) {
    if (kOutNorm != kNoNorm && exists) {
      prefetch_to_l2(at(params.out_gate, token, share.value_head) + column);
      prefetch_to_l2(params.norm_weight + column);
    }
  }

  KILN_DEVICE void store(const Params& params, const Share& share,
                         const StagedToken* staged) const {
    if (!__any_sync(kAllLanes, exists)) return;
    Chunk row{};
#pragma unroll
    for (int i = 0; i < kChunkElements; ++i) {
      if (exists) row.values[i] = staged[t].out[column + i];
    }
    uint4 bits = pack_chunk(row);
    if constexpr (kOutNorm != kNoNorm) {
      bits = gated_norm(
          row, load_chunk_if(exists, at(params.out_gate, token, share.value_head) + column),
          load_chunk_if(exists, params.norm_weight + column), params.norm_eps);
    }
    store_chunk_if(exists, at(params.out, token, share.value_head) + column, bits);
  }
};

KILN_DEVICE Share share_of(const Params& params, u32 block) {
  return {Request(params.batch, int(block / kValueHeads)), int(block % kValueHeads)};
}

// For one warp. Memory then stays busy while blocks stage and compute, which two blocks on an SM
// are too few to ensure.
KILN_DEVICE void prefetch_share(const Params& params, const Share& share) {
  const Request& request = share.request;
  if (!request.goes_in_steps(params.batch)) return;
  const int lane = lane_index();
  if (lane == 0 && request.has_state) {
    prefetch_range_to_l2(PooledState(params, request.slot, share.value_head, 0, 0).origin,
                         kValueDim * kHeadDim * PooledState::kBytes);
  }
  if (lane < request.accepted) {
    prefetch_range_to_l2(Draft(params, share, lane).decays, kChannels * sizeof(float));
  }
  // A lane for each 32-byte sector of a token's inputs.
  if (16 * lane >= kChannels) return;
  const Channel channel(params, share, 16 * lane);
  for (int t = 0; t < min(request.length, kStagedTokens); ++t) {
    prefetch_to_l2(channel.inputs + t * channel.token_stride);
    prefetch_to_l2(at(params.gate, request.first_token + t, share.value_head) +
                   (kHeadDecay ? 0 : 16 * lane % kHeadDim));
  }
#pragma unroll
  for (int i = 0; i < kHistory; ++i) {
    // These reach each sector whether the channels or the entries are contiguous.
    prefetch_to_l2(
        at(params.conv_state, request.slot, channel.index + i * 16 / max(kHistory, 1), i));
  }
}

KILN_DEVICE void serve(const Params& params, const Share& share) {
  const Request& request = share.request;
  if (!request.goes_in_steps(params.batch)) return;

  const PooledState pooled(params, request.slot, share.value_head, state_row(0), key_channel(0));
  State state;
  if (request.has_state) state.load(pooled);

  auto* staged = reinterpret_cast<StagedToken*>(dynamic_shared);
  int first = 0;
  do {
    const OutputChunk output(params, share, first);
    stage_tokens(staged, params, share, first);
    if (first == 0) {
      for (int i = 0; i < request.accepted; ++i) accept(state, Draft(params, share, i));
    }
    __syncthreads();
    const int end = min(first + kStagedTokens, request.length);
    if constexpr (kConvTaps > 0) {
      if (end == request.length) advance_conv_state<kValueDim>(params, share);
    }
    if (first == 0 && request.committed() == 0) state.store(pooled);
#pragma unroll 1
    for (int position = first; position < end; ++position) {
      const int draft = position - request.committed();
      take_token(state, staged[position - first], params.scale, kDraftTokens > 0 && draft >= 0,
                 Draft(params, share, draft));
      if (draft == -1) state.store(pooled);
    }
    __syncthreads();
    output.store(params, share, staged);
    first += kStagedTokens;
  } while (first < request.length);
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    delta_rule_step(const __grid_constant__ Params params) {
  // The chunk kernel serves other requests, and has itself waited for all earlier work. So blocks
  // run beside it, and only the last holds the chain.
  const bool beside_chunks = params.batch.has_chunk_kernel;
  if (!beside_chunks) join_kernel_chain();
  if (kBlocksAhead > 0 && threadIdx.x < 32 && blockIdx.x + kBlocksAhead < gridDim.x) {
    prefetch_share(params, share_of(params, blockIdx.x + kBlocksAhead));
  }
  serve(params, share_of(params, blockIdx.x));
  if (beside_chunks && blockIdx.x == gridDim.x - 1) join_kernel_chain();
}
