// The step kernel's tokens, on their way through shared memory.
#pragma once

#include "delta_rule/step_rows.cuh"

constexpr int kChannels = 2 * kHeadDim + kColumns;
constexpr int kStagedTokens = 1 + kDraftTokens;

struct alignas(16) StagedToken {
  float channels[kChannels];  // q, k and v
  float decays[kHeadDim];
  float out[kColumns];
  Element out_gate[kColumns];
  Element norm_weight[kColumns];
  float beta;

  KILN_DEVICE float* query() { return channels; }
  KILN_DEVICE float* key() { return channels + kHeadDim; }
  KILN_DEVICE float* values() { return channels + 2 * kHeadDim; }
};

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
  if constexpr (kThreads >= kChannels + kHeadDim) {
    // Each thread has one job, and needs the registers of only that.
    if (const int c = fresh_thread_index(); c < kChannels) {
      ChannelInputs channel;
      channel.load(params, share, first, c);
      channel.stage(staged);
    } else {
      GateInputs(params, share, first).stage(staged, params);
    }
    return;
  }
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

// The L2 norms of the staged queries and keys, in place.
KILN_DEVICE void normalise(StagedToken* staged, float scale) {
#pragma unroll
  for (int first = 0; first < 2 * kStagedTokens; first += kWarps * kRowStep) {
    const int index = first + threadIdx.x / kRowLanes;
    if (first + threadIdx.x / 32 * kRowStep >= 2 * kStagedTokens) break;
    float* vector = staged[index / 2].channels + index % 2 * kHeadDim;
    KeyShare share = share_of(vector);
    float squares = 0;
#pragma unroll
    for (const float value : share.values) squares = fmaf(value, value, squares);
    const float factor =
        (index % 2 == 0 ? scale : 1) * inverse_l2_norm(sum_over_lanes<kRowLanes>(squares));
#pragma unroll
    for (float& value : share.values) value *= factor;
    share.store(vector + key_channel());
  }
}

// A chunk of one staged token's output.
struct OutputChunk {
  static constexpr int kLanes = kColumns / kChunkElements;
  static_assert(kStagedTokens * kLanes <= kThreads);

  int t = fresh_thread_index() / kLanes;
  int column = fresh_thread_index() % kLanes * kChunkElements;
  int token;
  bool exists;

  KILN_DEVICE OutputChunk(const Request& request, int first)
      : token(request.first_token + first + t),
        exists(t < kStagedTokens && first + t < request.length) {}

  // What its norm needs. The same thread waits for that in `store`.
  KILN_DEVICE void fetch(const Params& params, const Share& share, StagedToken* staged) const {
    if (kOutNorm == kNoNorm || !exists) return;
    copy_chunk_async(shared_address(staged[t].out_gate + column),
                     at(params.out_gate, token, share.value_head) + column, true);
    copy_chunk_async(shared_address(staged[t].norm_weight + column), params.norm_weight + column,
                     true);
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
      commit_copies();
      wait_for_copies<0>();
      bits = gated_norm(row, load_chunk_if(exists, staged[t].out_gate + column),
                        load_chunk_if(exists, staged[t].norm_weight + column), params.norm_eps);
    }
    store_chunk_if(exists, at(params.out, token, share.value_head) + share.first_column + column,
                   bits);
  }
};
