// A stage's warp: all of a chunk's work that does not depend on the state.
#pragma once

#include "delta_rule/chunk_decay.cuh"
#include "delta_rule/chunk_io.cuh"

// Of q and k as they come. Tensor cores sum them exactly, and in fewer instructions than lanes do.
struct InputScores {
  ChunkScores with_keys;
  Scores queries_with_queries;

  KILN_DEVICE explicit InputScores(const Stage& stage) {
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      const int offset = key_chunk(lane_index() % 16, 2 * step + lane_index() / 16);
      Operand queries, keys;
      load_matrices(queries.bits, address_at(stage[Stage::kQueries] + offset));
      load_matrices(keys.bits, address_at(stage[Stage::kKeys] + offset));
      with_keys.keys.add<kIsBf16>(keys, keys);
      with_keys.queries.add<kIsBf16>(queries, keys);
      queries_with_queries.add<kIsBf16>(queries, queries);
    }
  }
};

// M. Under a strong decay its diagonal is nearly all of the output, so that comes from the inputs.
KILN_DEVICE void store_query_scores(const Stage& stage, Scores scores, float own_score) {
  const Pair<float> diagonal = of_own_tokens(own_score);
  const auto masked = [&](int own, int other) {
    const int ahead = 2 * lane_pair() + own - (4 * lane_quarter() + other);
    if (ahead == 0) return own == 0 ? diagonal.even : diagonal.odd;
    return ahead > 0 ? scores.at(own, other) : 0.0f;
  };
  const auto fragment = [&](int own, int half) {
    return pack<true>(masked(own, half), masked(own, half + 2));
  };
  shared_at<uint4>(stage[Stage::kQueryScores] + 16 * lane_index()) = {
      fragment(0, 0), fragment(0, 1), fragment(1, 0), fragment(1, 1)};
}

// T, a column to a lane, by forward substitution in floats. A product of powers of L would suit
// tensor cores, but its terms reach thousands and cancel when the keys are alike.
KILN_DEVICE void store_solver(const Stage& stage, Scores scores, float beta) {
  const auto quad = [&](int token, int quarter) -> float4& {
    return shared_at<float4>(stage[Stage::kKeyScores] + 64 * token + 16 * quarter);
  };
  const Pair<float> betas = of_own_tokens(beta);
#pragma unroll
  for (int own = 0; own < 2; ++own) {
    const float factor = own == 0 ? betas.even : betas.odd;
    quad(2 * lane_pair() + own, lane_quarter()) = {
        factor * scores.at(own, 0), factor * scores.at(own, 1), factor * scores.at(own, 2),
        factor * scores.at(own, 3)};
  }
  __syncwarp();

  const int token = lane_index() % kChunkTokens;
  float column[kChunkTokens];
#pragma unroll
  for (int i = 0; i < kChunkTokens; ++i) {
    column[i] = i == token ? beta : 0;
#pragma unroll
    for (int first = 0; first < i; first += 4) {
      const float4 bits = quad(i, first / 4);
      const float row[4] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
      for (int j = first; j < first + 4; ++j) {
        if (j < i) column[i] = fmaf(-row[j - first], column[j], column[i]);
      }
    }
  }
  const bool odd = lane_index() >= kChunkTokens;
  const auto entries = [&](int i) {
    return pack<true>(odd ? column[i + 1] : column[i], odd ? column[i + 3] : column[i + 2]);
  };
  shared_at<uint4>(stage[Stage::kSolver] + row_of_token(token) * StageLayout::kSolverPitch +
                   (odd ? 16 : 0)) = {entries(0), entries(4), entries(8), entries(12)};
}

KILN_DEVICE void prepare_chunk(const Stage& stage, const Params& params, const Share& share,
                               const Gate& gate, const TokenRange& range) {
  const int own = lane_index() % kChunkTokens;
  const bool exists = own < range.count;
  const Element beta = exists ? *at(params.beta, range.token + own, share.value_head) : 0;
  const Element gate_logit =
      kHeadDecay && exists ? *at(params.gate, range.token + own, share.value_head) : 0;

  // Only the convolution needs the values yet.
  wait_for_copies<(kConvTaps > 0 ? 0 : 1)>();
  __syncwarp();
  if constexpr (kConvTaps > 0) {
    convolve_inputs(stage);
    __syncwarp();
  }
  InputScores inputs(stage);
  const TokenScalars token{
      .exists = exists,
      .beta = exists ? sigmoid(to_float(beta)) : 0,
      .gate_logit = to_float(gate_logit),
      .query_factor = params.scale * inverse_l2_norm(inputs.queries_with_queries.diagonal()),
      .key_factor = inverse_l2_norm(inputs.with_keys.keys.diagonal())};
  const float own_score =
      inputs.with_keys.queries.diagonal() * token.query_factor * token.key_factor;
  __syncwarp();

  const ChunkScores scores = kHeadDecay ? decay_by_head(stage, gate, token, inputs.with_keys)
                                        : decay_by_channel(stage, gate, token);
  store_query_scores(stage, scores.queries, own_score);
  store_solver(stage, scores.keys, token.beta);
  wait_for_copies<0>();
  __syncwarp();
}

// The warp takes every kStages-th chunk. `parity` is that of its barriers, and outlasts the item.
KILN_DEVICE void prepare_chunks(const Stage& stage, const Params& params, const Share& share,
                                u32& parity) {
  const Gate gate(params, params.a_log[share.value_head]);
  const TokenRange first(share.request, stage.index);
  if (first.count <= 0) return;
  load_keys(stage, params, share, first);
  load_values(stage, params, share, first);
  for (int chunk = stage.index;; chunk += kStages) {
    const TokenRange range(share.request, chunk);
    const TokenRange next(share.request, chunk + kStages);
    prepare_chunk(stage, params, share, gate, range);
    if (lane_index() == 0) stage.prepared().arrive();

    stage.finished().wait(parity);
    parity ^= 1;
    if (next.count > 0) load_keys(stage, params, share, next);
    store_outputs(stage, params, share, range);
    if (next.count <= 0) return;
    // Each lane overwrites only what it has read itself.
    load_values(stage, params, share, next);
  }
}
