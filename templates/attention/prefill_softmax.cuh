// The running softmax of a warp's 16 rows of a tile, for both prefill kernels.
//
// A row's maximum is only a reference that keeps its weights in range, and most steps leave it
// alone. A step learns that it must rise either from the scores, by follow_maxima, or more cheaply
// from the sums of its weights, and then weighs again. Either way a row decides for itself, so its
// bits do not depend on the rows beside it, which may be unused and hold anything.
#pragma once

#include "attention/prefill_scores.cuh"

struct StepWeights {
  // fp16 ends at 2^16. bf16 has fp32's range, most of which is left to the values.
  static constexpr float kMostSum = kIsBf16 ? 0x1p30f : 0x1p15f;

  float values[kScores];
  float sums[2];  // of this lane's part of each row

  // NaN passes, since no maximum would cure it and unused rows may hold it.
  KILN_DEVICE bool lane_fits(int row) const { return !(sums[row] > kMostSum); }
  KILN_DEVICE bool all_fit() const { return __all_sync(kAllLanes, lane_fits(0) && lane_fits(1)); }
  KILN_DEVICE bool row_fits(int row) const {
    return (__ballot_sync(kAllLanes, !lane_fits(row)) >> lane_index() / 4 * 4 & 0xf) == 0;
  }
};

struct TileSoftmax {
  // E4M3 probabilities are lifted to the top of their small range, which ends at 448.
  static constexpr float kPeak = kFp8Products ? 7.0f : 0.0f;
  static constexpr float kSlack = kFp8Products ? 1.75f : kMaximumSlack;

  RowSoftmax rows[2];  // denominators are over this lane's keys only
  TileScoring tile_scoring;
  bool any_raised;  // of the warp's maxima, in the latest step
  float rescale[2];
  float factors[2];  // from a prepared score to its exponent

  KILN_DEVICE void begin(const Scoring& scoring, const Tile& tile, int warp) {
    rows[0] = rows[1] = {};
    tile_scoring.begin(scoring, tile, warp);
  }

  // Every step begins with this, on its dot products.
  KILN_DEVICE void prepare(const Scoring& scoring, const Tile& tile, int warp, KeyStep keys,
                           float* scores) {
    tile_scoring.apply(scoring, tile, warp, keys, scores);
    factors[0] = factors[1] = tile_scoring.rule.last_factor(scoring);
  }

  // Raises the maxima that a score passes by kSlack. rescale_outputs must follow.
  KILN_DEVICE void follow_maxima(float* scores) {
    const float tops[2] = {lane_top(scores, 0), lane_top(scores, 1)};
    const auto outgrows = [&](float top, int row) { return top > rows[row].maximum + kSlack; };
    any_raised = __any_sync(kAllLanes, outgrows(tops[0], 0) || outgrows(tops[1], 1));
    if (any_raised) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float top = row_top(tops[row]);
        raise(row, top, outgrows(top, row));
      }
    }
    if constexpr (kScoreCode) round_huge_rows(scores);
  }

  // Raises the maxima of rows whose sums are too large. rescale_outputs and weigh must follow.
  KILN_DEVICE void raise_unfit_rows(const float* scores, const StepWeights& weights) {
    any_raised = true;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      raise(row, row_top(lane_top(scores, row)), !weights.row_fits(row));
    }
  }

  // A step's scores may be weighed in several runs, in order.
  template <int kBegin = 0, int kEnd = kScores>
  KILN_DEVICE void weigh(const float* scores, StepWeights& weights) const {
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i) {
      const int row = i / 2 % 2;
      const float weight = fast_exp2(fmaf(scores[i], factors[row], -rows[row].maximum));
      weights.values[i] = weight;
      weights.sums[row] = i == 2 * row ? weight : weights.sums[row] + weight;
    }
  }

  KILN_DEVICE void add_to_denominators(const StepWeights& weights) {
    rows[0].denominator += weights.sums[0];
    rows[1].denominator += weights.sums[1];
  }

  template <int kOutputs>
  KILN_DEVICE void rescale_outputs(float* out) const {
    if (!any_raised) return;
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) out[i] *= rescale[i / 2 % 2];
  }

 private:
  KILN_DEVICE float lane_top(const float* scores, int row) const {
    float even = scores[2 * row];
    float odd = scores[2 * row + 1];
#pragma unroll
    for (int i = 4 + 2 * row; i < kScores; i += 4) {
      even = fmaxf(even, scores[i]);
      odd = fmaxf(odd, scores[i + 1]);
    }
    return fmaf(fmaxf(even, odd), factors[row], -kPeak);
  }

  static KILN_DEVICE float row_top(float top) {
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
    return fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
  }

  KILN_DEVICE void raise(int row, float top, bool wanted) {
    const float raised = wanted ? fmaxf(top, rows[row].maximum) : rows[row].maximum;
    rescale[row] = fast_exp2(rows[row].maximum - raised);
    rows[row] = {raised, __fmul_rn(rows[row].denominator, rescale[row])};
  }

  // An expression may give scores such as -1e30, whose exact product is far from the rounded one
  // that is the maximum. Such a row's products are rounded in the same way here, and its factor
  // becomes 1.
  KILN_DEVICE void round_huge_rows(float* scores) {
    const auto is_huge = [&](int row) {
      return fabsf(rows[row].maximum) > 0x1p20f && rows[row].maximum != kNoMaximum;
    };
    if (!__any_sync(kAllLanes, is_huge(0) || is_huge(1))) return;
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      if (is_huge(i / 2 % 2)) scores[i] = fmaf(scores[i], factors[i / 2 % 2], -kPeak) + kPeak;
    }
    if (is_huge(0)) factors[0] = 1.0f;
    if (is_huge(1)) factors[1] = 1.0f;
  }
};
