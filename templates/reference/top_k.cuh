// Rows of scores for top-k, and the columns that it must list.
#pragma once

#include "reference/fill.cuh"

namespace kiln::reference {

enum class ScoreKind : int {
  kNormal,
  kTies,     // a few values, both zeros among them
  kEqual,    // one value
  kRising,   // each row ascends or descends
  kBursts,   // neighbours are nearly equal, which misleads a sample
  kSpecial,  // NaN, infinities and subnormals among ordinary values
  kMasked,   // nearly all are NaN or -infinity
};

struct DrawScoresParams {
  Index threads = 0;  // one for each float of the rows, their gaps included
  float* scores = nullptr;
  Index row_stride = 0;
  const int* row_lens = nullptr;
  ScoreKind kind = ScoreKind::kNormal;
  unsigned long long seed = 0;
};

KILN_PORTABLE float draw_score(const DrawScoresParams& p, Index row, Index column) {
  const unsigned long long row_seed = hash(p.seed + row);
  const float value = normal(hash(row_seed + column));
  const unsigned long long dice = hash(~row_seed + column);
  const auto nan = reinterpret_bits<float>(dice >> 63 != 0 ? 0x7fc00000U : 0xffffffffU);
  switch (p.kind) {
    case ScoreKind::kTies:
      return rintf(row % 2 == 0 ? value : fminf(value, 0.4F));
    case ScoreKind::kEqual:
      return -3;
    case ScoreKind::kRising:
      return static_cast<float>(row % 2 == 0 ? column : -column);
    case ScoreKind::kBursts:
      return normal(hash(row_seed - 1 - column / 8)) + 1e-4F * value;
    case ScoreKind::kSpecial:
      if (dice % 997 == 0) return infinity();
      if (dice % 5 == 0) return dice % 2 == 0 ? nan : -infinity();
      return row % 2 == 0 ? value * 1e-40F : value * 9e37F;
    case ScoreKind::kMasked:
      if (dice % (1 + 40 * (row % 8)) == 1) return dice % 7 == 0 ? -3.4028234e38F : value;
      return dice % 2 == 0 ? nan : -infinity();
    default:
      return value;
  }
}

// What must not be read would win.
KILN_PORTABLE void draw_scores(const DrawScoresParams& p, Index thread) {
  const Index row = thread / p.row_stride;
  const Index column = thread % p.row_stride;
  p.scores[thread] = column < p.row_lens[row] ? draw_score(p, row, column) : infinity();
}

struct TopKParams {
  Index threads = 0;  // one for each row
  const float* scores = nullptr;
  Index row_stride = 0;
  const int* row_lens = nullptr;
  int top_k = 0;
  int* columns = nullptr;  // [rows, top_k]
};

// Keeps a heap of the best columns so far, with the worst at its root, and leaves them unordered.
KILN_PORTABLE void list_top_k(const TopKParams& p, Index row) {
  const float* scores = p.scores + row * p.row_stride;
  int* heap = p.columns + row * p.top_k;
  const auto score_of = [&](int column) { return column < 0 ? -infinity() : scores[column]; };
  const auto worse = [&](int a, int b) {
    return score_of(a) < score_of(b) || (score_of(a) == score_of(b) && a > b);
  };
  for (int i = 0; i < p.top_k; ++i) heap[i] = -1;

  float worst = -infinity();
  const int length = p.row_lens[row];
  for (int column = 0; column < length; ++column) {
    if (scores[column] < worst || !worse(heap[0], column)) continue;
    int place = 0;
    for (int child = 1; child < p.top_k; child = 2 * place + 1) {
      if (child + 1 < p.top_k && worse(heap[child + 1], heap[child])) ++child;
      if (!worse(heap[child], column)) break;
      heap[place] = heap[child];
      place = child;
    }
    heap[place] = column;
    worst = score_of(heap[0]);
  }
}

}  // namespace kiln::reference
