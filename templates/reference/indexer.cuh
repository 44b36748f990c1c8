// Judges an indexer's scores where they lie, since they are too many to keep twice.
#pragma once

#include "reference/element.cuh"

namespace kiln::reference {

// What a token's rows must hold: `scored` columns, then +infinity up to `columns`, then poison.
struct IndexQuery {
  Index first_key = 0;  // in the list of keys
  int keys = 0;
  int scored = 0;
  int columns = 0;
};

struct IndexKey {
  Index offset = 0;
  float scale = 1;
};

// The worst of the columns that one thread has judged.
struct ScoreReport {
  float error = 0;  // relative to the products of the vectors' lengths
  float got = 0;
  float expected = 0;
  int column = 0;
};

struct JudgeScoresParams {
  Index threads = 0;  // `lanes` for each row
  Index lanes = 0;
  // Every column is checked for having been written, and one in this many for its value.
  Index period = 1;
  int format = kElementFormat;
  const void* q = nullptr;
  Strided q_layout;
  const void* k = nullptr;
  const IndexKey* keys = nullptr;
  const IndexQuery* queries = nullptr;
  const float* weights = nullptr;  // [tokens, heads]
  int block_keys = 0;              // 0: heads are summed
  const float* scores = nullptr;
  Strided layout;  // whose width includes the gap after a row
  ScoreReport* reports = nullptr;
};

KILN_PORTABLE bool is_nan(float value) { return !(value <= infinity()); }

struct Score {
  float value = 0;
  float magnitude = 0;
};

template <bool kBf16>
KILN_PORTABLE Score index_product(const JudgeScoresParams& p, Index token, Index head, Index key) {
  const IndexKey place = p.keys[p.queries[token].first_key + key];
  float product = 0;
  float q_square = 0;
  float k_square = 0;
  for (Index dim = 0; dim < p.q_layout.width; dim += kVectorLength) {
    const Vector<float> q = load<kBf16>(p.format, p.q, p.q_layout.offset(token, head) + dim);
    const Vector<float> k = load<kBf16>(p.format, p.k, place.offset + dim);
    product += dot(q, k);
    q_square += dot(q, q);
    k_square += dot(k, k);
  }
  return {product * place.scale, sqrtf(q_square * k_square) * place.scale};
}

template <bool kBf16>
KILN_PORTABLE Score index_score(const JudgeScoresParams& p, Index token, Index group,
                                Index column) {
  if (p.block_keys > 0) {
    Score best{-infinity(), 0};
    const Index first = column * p.block_keys;
    for (Index key = first; key < first + p.block_keys && key < p.queries[token].keys; ++key) {
      const Score score = index_product<kBf16>(p, token, group, key);
      if (is_nan(score.value)) return score;
      if (score.value > best.value) best = score;
    }
    return best;
  }
  Score sum;
  for (Index head = 0; head < p.q_layout.groups; ++head) {
    const Score score = index_product<kBf16>(p, token, head, column);
    const float weight = p.weights[token * p.q_layout.groups + head];
    sum.value += weight * (score.value < 0 ? 0 : score.value);
    sum.magnitude += weight * score.magnitude * weight * score.magnitude;
  }
  return {sum.value, sqrtf(sum.magnitude)};
}

template <bool kBf16>
KILN_PORTABLE void judge_scores(const JudgeScoresParams& p, Index thread) {
  constexpr unsigned kPoison = 0xffffffffU;
  const Index row = thread / p.lanes;
  const Index token = row / p.layout.groups;
  const Index group = row % p.layout.groups;
  const IndexQuery query = p.queries[token];
  ScoreReport worst;
  for (Index column = thread % p.lanes; column < p.layout.width; column += p.lanes) {
    const float got = p.scores[p.layout.offset(token, group) + column];
    const bool written = reinterpret_bits<unsigned>(got) != kPoison;
    ScoreReport report{0, got, infinity(), static_cast<int>(column)};
    if (column >= query.columns) {
      report.expected = reinterpret_bits<float>(kPoison);
      if (written) report.error = infinity();
    } else if (column >= query.scored) {
      if (got != infinity()) report.error = infinity();
    } else if (!written || (column / p.lanes + row) % p.period == 0) {
      const Score score = index_score<kBf16>(p, token, group, column);
      report.expected = score.value;
      const bool both_nan = is_nan(got) && is_nan(score.value);
      if (!written || (!both_nan && got != score.value)) {
        const float error = fabsf(got - score.value) / score.magnitude;
        report.error = is_nan(error) ? infinity() : error;
      }
    }
    if (report.error > worst.error) worst = report;
  }
  p.reports[thread] = worst;
}

}  // namespace kiln::reference
