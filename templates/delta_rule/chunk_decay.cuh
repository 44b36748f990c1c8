// Turns a stage's q, k and gate into the decayed operands Q+, K+ and Kc, and scores the chunk's
// tokens against each other.
//
// A score sums k_i k_j exp(G_i - G_j) over the channels, and an MMA needs that factor as one part
// for each token. exp(G_i) and exp(-G_j) will do while the gate keeps both in range. Otherwise the
// chunk is halved again and again: tokens on either side of a cut are decayed to that cut, by
// factors of at most 1, and every two tokens lie across exactly one cut.
#pragma once

#include "delta_rule/chunk_stage.cuh"

// Of token lane % 16. One beyond the request's end has no beta and no decay, so it does nothing.
struct TokenScalars {
  bool exists;
  float beta;
  float gate_logit;    // where a head has one decay
  float query_factor;  // the scale over the norm
  float key_factor;
};

// Only those of a token with earlier ones mean anything.
struct ChunkScores {
  Scores keys;
  Scores queries;
};

// Four neighbouring channels.
struct Quad {
  float values[4];

  template <typename Function>
  static KILN_DEVICE Quad of(Function element) {
    return {{element(0), element(1), element(2), element(3)}};
  }
  KILN_DEVICE float operator[](int i) const { return values[i]; }
  KILN_DEVICE Quad operator*(const Quad& other) const {
    return of([&](int i) { return values[i] * other[i]; });
  }
  KILN_DEVICE Quad operator*(float factor) const {
    return of([&](int i) { return values[i] * factor; });
  }
  KILN_DEVICE void add_dot(const Quad& other, float& sum) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = fmaf(values[i], other[i], sum);
  }
};

// For the lane's two tokens.
template <typename T>
struct Pair {
  T even;
  T odd;
};

template <typename T>
KILN_DEVICE Pair<Quad> operator*(const Pair<Quad>& rows, const Pair<T>& factors) {
  return {rows.even * factors.even, rows.odd * factors.odd};
}

KILN_DEVICE Pair<Quad> operator*(const Pair<Quad>& rows, const Quad& factors) {
  return {rows.even * factors, rows.odd * factors};
}

KILN_DEVICE Pair<float> of_own_tokens(float of_lane_token) {
  return {__shfl_sync(kAllLanes, of_lane_token, 2 * lane_pair()),
          __shfl_sync(kAllLanes, of_lane_token, 2 * lane_pair() + 1)};
}

// bf16 whatever the tensors are, for its range.
KILN_DEVICE Operand to_operand(const Pair<Quad>& rows) {
  return {{pack<true>(rows.even[0], rows.even[1]), pack<true>(rows.odd[0], rows.odd[1]),
           pack<true>(rows.even[2], rows.even[3]), pack<true>(rows.odd[2], rows.odd[3])}};
}

// The lane's four channels in one of kHeadDim / 16 steps. A sum over channels takes them in any
// order, and this one has no bank conflicts.
struct Slice {
  int channel;
  int offset;

  KILN_DEVICE explicit Slice(int step) {
    const int chunk = step / 4 * 8 + lane_quarter() / 2 * 4 + step % 4;
    channel = 8 * chunk + lane_quarter() % 2 * 4;
    offset = key_chunk(lane_pair(), chunk) + lane_quarter() % 2 * 8;
  }

  KILN_DEVICE Pair<Quad> load(int tile) const {
    const auto widen = [](uint2 bits) {
      const float2 low = unpack(bits.x), high = unpack(bits.y);
      return Quad{{low.x, low.y, high.x, high.y}};
    };
    return {widen(row(tile, 0)), widen(row(tile, 8))};
  }

  KILN_DEVICE void store(int tile, const Operand& operand) const {
    row(tile, 0) = {operand.bits[0], operand.bits[2]};
    row(tile, 8) = {operand.bits[1], operand.bits[3]};
  }

  KILN_DEVICE void store_decays(const Stage& stage, const Quad& decays) const {
    if (lane_pair() != 0) return;
    stage.decay_pair(channel) = {decays[0], decays[1]};
    stage.decay_pair(channel + 2) = {decays[2], decays[3]};
  }

 private:
  KILN_DEVICE uint2& row(int tile, int first_row) const {
    return shared_at<uint2>(tile + offset + first_row * kKeyPitch);
  }
};

// Products of decays within a span of tokens, which starts as the lane's pair and doubles.
struct Span {
  Quad whole;
  Quad before = {{1, 1, 1, 1}};  // the lane's pair
  Quad after = {{1, 1, 1, 1}};

  KILN_DEVICE void merge_with_neighbour(int pairs) {
    const bool is_later = (lane_pair() & pairs) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float other = __shfl_xor_sync(kAllLanes, whole[i], 4 * pairs);
      if (is_later) before.values[i] *= other;
      if (!is_later) after.values[i] *= other;
      whole.values[i] *= other;
    }
  }
};

// The lane's q and k, decayed from a span's start, and its k, decayed to the span's end.
struct DecayedRows {
  Pair<Quad> late_queries;
  Pair<Quad> late_keys;
  Pair<Quad> early_keys;

  // To the span as it has grown since the last call.
  KILN_DEVICE void extend(Span& span) {
    *this = {late_queries * span.before, late_keys * span.before, early_keys * span.after};
    span = {span.whole};
  }
};

// Scores across the cuts between spans of 1, 2 and 4 pairs, and within the lane's pair.
struct CutScores {
  ChunkScores across[3];
  float keys_within = 0;
  float queries_within = 0;

  KILN_DEVICE ChunkScores gather() {
    return {merge(sum_over_lanes<4>(keys_within), across[0].keys, across[1].keys, across[2].keys),
            merge(sum_over_lanes<4>(queries_within), across[0].queries, across[1].queries,
                  across[2].queries)};
  }

 private:
  // Two tokens lie across the cut of the highest bit in which their pairs differ.
  static KILN_DEVICE Scores merge(float within, Scores near, Scores middle, Scores far) {
    Scores scores;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int own = i / 4, other = i % 4;
      const int apart = lane_pair() ^ (2 * lane_quarter() + other / 2);
      const float one = near.at(own, other), two = middle.at(own, other), four = far.at(own, other);
      const float close = apart == 0 ? within : one;
      const float distant = apart < 4 ? two : four;
      scores.at(own, other) = apart < 2 ? close : distant;
    }
    return scores;
  }
};

KILN_DEVICE ChunkScores decay_by_channel(const Stage& stage, const Gate& gate,
                                         const TokenScalars& token) {
  const Pair<float> depths = of_own_tokens(token.exists ? gate.depth : 0);
  const Pair<float> query_factors = of_own_tokens(token.query_factor);
  const Pair<float> key_factors = of_own_tokens(token.key_factor);
  ChunkScores scores;
  CutScores cuts;
#pragma unroll(kUnroll)
  for (int step = 0; step < kHeadDim / 16; ++step) {
    const Slice slice(step);
    const Pair<Quad> logits = slice.load(stage[Stage::kCarriedKeys]);
    const float4 bias_bits = shared_at<float4>(kGateBiases + 4 * slice.channel);
    const Quad biases{{bias_bits.x, bias_bits.y, bias_bits.z, bias_bits.w}};
    const auto decays = [&](const Quad& logit, float depth) {
      return Quad::of([&](int i) {
        return fast_exp2(depth * Gate::shape(fmaf(gate.slope, logit[i], biases[i])));
      });
    };
    const Quad even = decays(logits.even, depths.even), odd = decays(logits.odd, depths.odd);
    Span span{even * odd};

    const Pair<Quad> queries = slice.load(stage[Stage::kQueries]) * query_factors;
    const Pair<Quad> keys = slice.load(stage[Stage::kKeys]) * key_factors;
    const Pair<Quad> from_start{even, span.whole};
    DecayedRows rows{queries * from_start, keys * from_start, {keys.even * odd, keys.odd}};
    if constexpr (!kShallowGate) {
      keys.odd.add_dot(rows.early_keys.even, cuts.keys_within);
      queries.odd.add_dot(rows.early_keys.even, cuts.queries_within);
    }
    const auto cross = [&](int pairs, ChunkScores& across) {
      if constexpr (!kShallowGate) {
        rows.extend(span);
        const Operand earlier = to_operand(rows.early_keys);
        across.keys.add(to_operand(rows.late_keys), earlier);
        across.queries.add(to_operand(rows.late_queries), earlier);
      }
      span.merge_with_neighbour(pairs);
    };
    cross(1, cuts.across[0]);
    cross(2, cuts.across[1]);
    cross(4, cuts.across[2]);
    rows.extend(span);

    const Operand decayed_queries = to_operand(rows.late_queries);
    const Operand decayed_keys = to_operand(rows.late_keys);
    slice.store(stage[Stage::kQueries], decayed_queries);
    slice.store(stage[Stage::kKeys], decayed_keys);
    slice.store(stage[Stage::kCarriedKeys], to_operand(rows.early_keys));
    slice.store_decays(stage, span.whole);
    if constexpr (kShallowGate) {
      const Operand grown_keys = to_operand(
          rows.early_keys * Quad::of([&](int i) { return fast_reciprocal(span.whole[i]); }));
      scores.keys.add(decayed_keys, grown_keys);
      scores.queries.add(decayed_queries, grown_keys);
    }
  }
  return kShallowGate ? scores : cuts.gather();
}

// One decay for the whole head leaves the dot product, so the scores of the inputs only need
// scaling.
KILN_DEVICE ChunkScores decay_by_head(const Stage& stage, const Gate& gate,
                                      const TokenScalars& token, ChunkScores scores) {
  // Any deeper decay also leaves nothing, and would cost the running sum its precision.
  constexpr float kDeepest = -64;
  const float own =
      gate.depth * Gate::shape(fmaf(gate.slope, token.gate_logit, shared_at<float>(kGateBiases)));
  const float sum = warp_inclusive_sum(token.exists ? fmaxf(own, kDeepest) : 0);
  const float total = __shfl_sync(kAllLanes, sum, kChunkTokens - 1);
  const Pair<float> to_queries = of_own_tokens(token.query_factor * fast_exp2(sum));
  const Pair<float> to_keys = of_own_tokens(token.key_factor * fast_exp2(sum));
  const Pair<float> to_end = of_own_tokens(token.key_factor * fast_exp2(total - sum));
  const float whole = fast_exp2(total);
#pragma unroll(kUnroll)
  for (int step = 0; step < kHeadDim / 16; ++step) {
    const Slice slice(step);
    const Pair<Quad> queries = slice.load(stage[Stage::kQueries]);
    const Pair<Quad> keys = slice.load(stage[Stage::kKeys]);
    slice.store(stage[Stage::kQueries], to_operand(queries * to_queries));
    slice.store(stage[Stage::kKeys], to_operand(keys * to_keys));
    slice.store(stage[Stage::kCarriedKeys], to_operand(keys * to_end));
  }
  if (4 * lane_index() < kHeadDim) {
    shared_at<float4>(stage[Stage::kDecays] + 16 * lane_index()) = {whole, whole, whole, whole};
  }

  const Pair<float> sums = of_own_tokens(sum);
  const Pair<float> query_factors = of_own_tokens(token.query_factor);
  const Pair<float> key_factors = of_own_tokens(token.key_factor);
#pragma unroll
  for (int other = 0; other < 4; ++other) {
    const float other_sum = __shfl_sync(kAllLanes, sum, 4 * lane_quarter() + other);
    const float other_factor = __shfl_sync(kAllLanes, token.key_factor, 4 * lane_quarter() + other);
    const float even = other_factor * fast_exp2(sums.even - other_sum);
    const float odd = other_factor * fast_exp2(sums.odd - other_sum);
    scores.keys.at(0, other) *= key_factors.even * even;
    scores.keys.at(1, other) *= key_factors.odd * odd;
    scores.queries.at(0, other) *= query_factors.even * even;
    scores.queries.at(1, other) *= query_factors.odd * odd;
  }
  return scores;
}
