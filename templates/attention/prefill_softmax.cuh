// The running softmax of a warp's 16 rows of a tile, for both prefill kernels: mma.sync and wgmma
// lay accumulators out alike. A lane has two rows, lane / 4 and 8 below it, and score i is of row
// i / 2 % 2 and key 8(i / 4) + 2(lane % 4) + i % 2.
#pragma once

#include "attention/prefill_steps.cuh"
#include "common/threads.cuh"

constexpr int kScores = kKeyTile / 2;

// With narrow heads and long runs of keys, the softmax sets the pace of three warpgroups. What
// hides it takes their last free registers, which an uneven group, a soft cap or a stash needs.
constexpr bool kSoftmaxBound = kTileRows == 192 && kHeadDim <= 64 && kKvFormat == kElementFormat &&
                               (kGroup & (kGroup - 1)) == 0 && !kSoftCap && !kBatchInvariant &&
                               !kLocal && !kMaskCode && !kScoreCode;

struct TileSoftmax {
  // E4M3 probabilities are lifted to the top of their small range, which ends at 448.
  static constexpr float kPeak = kFp8Products ? 7.0f : 0.0f;
  static constexpr float kSlack = kFp8Products ? 1.75f : kMaximumSlack;

  RowSoftmax rows[2];  // denominators are over this lane's keys only
  ScoreRule rule;
  float slopes[2];
  ScoreRow score_rows[2];
  bool any_raised;  // of the warp's maxima, in the latest step; most steps raise none
  float rescale[2];
  float factors[2];  // from a prepared score to its exponent

  KILN_DEVICE void begin(const Scoring& scoring, const Tile& tile, int warp) {
    rule = ScoreRule::of(scoring, tile.request, tile.kv_head());
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows[i] = {};
      slopes[i] = ScoreRule::slope_of(scoring, tile.place(own_row(warp, i)).head);
      score_rows[i].open(scoring, own_query(tile, warp, i), rule.natural_scale());
    }
  }

  // Turns dot products into probabilities. Earlier outputs must then be rescaled.
  KILN_DEVICE void step(const Scoring& scoring, const Tile& tile, int warp, KeyStep keys,
                        float* scores) {
    prepare(scoring, tile, warp, keys, scores);
    exponentiate(scores);
  }

  // A step's first half: shapes and masks the scores, and finds the rows' maxima.
  KILN_DEVICE void prepare(const Scoring& scoring, const Tile& tile, int warp, KeyStep keys,
                           float* scores) {
    const int first_key = keys.first_key;
    if constexpr (kSoftCap || kAlibi) shape(scoring, tile, warp, first_key, scores);
    if constexpr (kScoreCode) shape_by_code(scoring, tile, warp, keys, scores);
    if (kMaskCode && keys.partial) mask_by_code(scoring, tile, warp, first_key, scores);
    if (first_key + kKeyTile > visible_keys_end(tile.position_of(warp * 16), tile.kv_len) ||
        (kLocal && first_key < first_visible_key(tile.position_of(warp * 16 + 15)))) {
      kLocal ? mask_both_ends(tile, warp, first_key, scores)
             : mask_end(tile, warp, first_key, scores);
    }
    if (uses_tree(scoring, tile.q_len) && first_key + kKeyTile > tile.kv_len - tile.q_len) {
      mask_tree(scoring, tile, warp, first_key, scores);
    }

    const float factor = rule.last_factor(scoring);
    any_raised = false;
    if (!kSoftmaxBound || may_outgrow(scores, factor)) raise_maxima(scores, factor);
    factors[0] = factors[1] = factor;
    if constexpr (kScoreCode) round_huge_rows(scores);
  }

  KILN_DEVICE void exponentiate(float* scores) {
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], factors[i / 2 % 2], -rows[i / 2 % 2].maximum));
      rows[i / 2 % 2].denominator += scores[i];
    }
  }

  template <int kOutputs>
  KILN_DEVICE void rescale_outputs(float* out) const {
    if (!any_raised) return;
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) out[i] *= rescale[i / 2 % 2];
  }

 private:
  static KILN_DEVICE int own_row(int warp, int i) { return warp * 16 + lane_index() / 4 + 8 * i; }
  static KILN_DEVICE int key_of(int score) { return score / 4 * 8 + score % 2; }
  static KILN_DEVICE int lane_key(int first_key) { return first_key + lane_index() % 4 * 2; }

  // Floats that are not negative order as integers, of which Hopper compares three at once. The
  // others count as 0, which at worst asks for the exact test.
  KILN_DEVICE bool may_outgrow(const float* scores, float factor) const {
    bool outgrown = false;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      int bounds[2] = {};
#pragma unroll
      for (int i = 2 * row; i < kScores; i += 4) {
        int& bound = bounds[i / 4 % 2];
        bound = max(max(bound, __float_as_int(scores[i])), __float_as_int(scores[i + 1]));
      }
      const float top = fmaf(__int_as_float(max(bounds[0], bounds[1])), factor, -kPeak);
      outgrown |= !(top <= rows[row].maximum + kSlack);
    }
    return __any_sync(kAllLanes, outgrown);
  }

  KILN_DEVICE void raise_maxima(const float* scores, float factor) {
    float top[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float even = scores[2 * row];
      float odd = scores[2 * row + 1];
#pragma unroll
      for (int i = 4 + 2 * row; i < kScores; i += 4) {
        even = fmaxf(even, scores[i]);
        odd = fmaxf(odd, scores[i + 1]);
      }

      top[row] = fmaf(fmaxf(even, odd), factor, -kPeak);
    }
    const auto outgrown = [&](int row) { return top[row] > rows[row].maximum + kSlack; };
    any_raised = __any_sync(kAllLanes, outgrown(0) || outgrown(1));
    if (any_raised) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        top[row] = fmaxf(top[row], __shfl_xor_sync(kAllLanes, top[row], 1));
        top[row] = fmaxf(top[row], __shfl_xor_sync(kAllLanes, top[row], 2));
        const float raised = outgrown(row) ? top[row] : rows[row].maximum;
        rescale[row] = fast_exp2(rows[row].maximum - raised);
        rows[row] = {raised, __fmul_rn(rows[row].denominator, rescale[row])};
      }
    }
  }

  KILN_DEVICE void shape(const Scoring& scoring, const Tile& tile, int warp, int first_key,
                         float* scores) const {
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const float distance = tile.position_of(own_row(warp, i / 2 % 2)) - lane_key(first_key);
      scores[i] = rule.shape(scoring, scores[i], slopes[i / 2 % 2], distance - key_of(i));
    }
  }

  static KILN_DEVICE QueryRow own_query(const Tile& tile, int warp, int i) {
    const RowPlace place = tile.place(own_row(warp, i));
    return {tile.request, tile.q_len,  tile.kv_len,
            place.head,   place.token, tile.position_of(own_row(warp, i))};
  }

  KILN_DEVICE void shape_by_code(const Scoring& scoring, const Tile& tile, int warp, KeyStep keys,
                                 float* scores) {
    const QueryRow queries[2] = {own_query(tile, warp, 0), own_query(tile, warp, 1)};
    if (score_code::kMayBeSteady && keys.steady) {
      const ScoreTerms terms[2] = {score_rows[0].terms(scoring, queries[0], {keys.first_key, 0}),
                                   score_rows[1].terms(scoring, queries[1], {keys.first_key, 0})};
#pragma unroll
      for (int i = 0; i < kScores; ++i)
        scores[i] = score_rows[i / 2 % 2].shape(scores[i], terms[i / 2 % 2]);
      return;
    }
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      ScoreRow& row = score_rows[i / 2 % 2];
      const Key key{lane_key(keys.first_key), key_of(i)};
      scores[i] = row.shape(scores[i], row.terms(scoring, queries[i / 2 % 2], key));
    }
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

  // Few steps are partial, so the rows' values are worked out here and hold no registers between.
  static KILN_DEVICE void mask_by_code(const Scoring& scoring, const Tile& tile, int warp,
                                       int first_key, float* scores) {
    const QueryRow queries[2] = {own_query(tile, warp, 0), own_query(tile, warp, 1)};
    MaskRow mask_rows[2];
    mask_rows[0].open(scoring, queries[0]);
    mask_rows[1].open(scoring, queries[1]);
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const Key key{lane_key(first_key), key_of(i)};
      const bool visible = mask_rows[i / 2 % 2].sees(scoring, queries[i / 2 % 2], key);
      scores[i] = visible ? scores[i] : minus_infinity();
    }
  }

  static KILN_DEVICE void mask_end(const Tile& tile, int warp, int first_key, float* scores) {
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const int position = tile.position_of(own_row(warp, i / 2 % 2));
      const int end = visible_keys_end(position, tile.kv_len) - lane_key(first_key);
      scores[i] = key_of(i) < end ? scores[i] : minus_infinity();
    }
  }

  // A bit for each of a row's 32 scores from `first` on, set if its key is below `end`.
  static KILN_DEVICE u32 bits_below(int end, int first_key, int first) {
    const int keys = end - lane_key(first_key);
    const int count = (keys >> 3) * 2 + min(keys & 7, 2) - first;
    return __funnelshift_lc(~0u, 0, max(count, 0));
  }

  // One instruction moves seven bits into predicates, where a score would take two comparisons.
  static KILN_DEVICE void mask_both_ends(const Tile& tile, int warp, int first_key, float* scores) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int position = tile.position_of(own_row(warp, row));
#pragma unroll
      for (int first = 0; first < kScores / 2; first += 32) {
        const u32 visible = bits_below(visible_keys_end(position, tile.kv_len), first_key, first) &
                            ~bits_below(first_visible_key(position), first_key, first);
#pragma unroll
        for (int i = first; i < first + 32 && i < kScores / 2; ++i) {
          float& score = scores[i / 2 * 4 + 2 * row + i % 2];
          score = (visible & 1u << i % 32) != 0 ? score : minus_infinity();
        }
      }
    }
  }

  // Takes 32 keys at a time from two neighbouring words, shifted to this lane's first key.
  static KILN_DEVICE void mask_tree(const Scoring& scoring, const Tile& tile, int warp,
                                    int first_key, float* scores) {
    const int first_node = lane_key(first_key) - (tile.kv_len - tile.q_len);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int token =
          min(tile.place(own_row(warp, row)).token, tile.first_token + tile.tokens - 1);
      const int* words = scoring.tree_mask + token * scoring.tree_token_words;
      const auto word = [&](int index) {
        return u32(index) < u32(scoring.tree_words) ? words[index] : -1;
      };
#pragma unroll
      for (int first = 0; first < kScores; first += 16) {
        const int index = (first_node >> 5) + first / 16;
        const u32 bits = __funnelshift_r(word(index), word(index + 1), first_node);
#pragma unroll
        for (int i = first; i < first + 16 && i < kScores; ++i) {
          if (i / 2 % 2 == row && (bits >> key_of(i) % 32 & 1) == 0) scores[i] = minus_infinity();
        }
      }
    }
  }
};
