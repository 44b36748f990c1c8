// Shapes and masks a step's scores for a warp's 16 rows of a tile, in both prefill kernels:
// mma.sync and wgmma lay accumulators out alike. A lane has two rows, lane / 4 and 8 below it, and
// score i is of row i / 2 % 2 and key 8(i / 4) + 2(lane % 4) + i % 2.
#pragma once

#include "attention/prefill_steps.cuh"
#include "common/threads.cuh"

constexpr int kScores = kKeyTile / 2;

struct TileScoring {
  ScoreRule rule;
  float slopes[2];
  ScoreRow score_rows[2];

  KILN_DEVICE void begin(const Scoring& scoring, const Tile& tile, int warp) {
    rule = ScoreRule::of(scoring, tile.request, tile.kv_head());
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      slopes[i] = ScoreRule::slope_of(scoring, tile.place(own_row(warp, i)).head);
      score_rows[i].open(scoring, own_query(tile, warp, i), rule.natural_scale());
    }
  }

  KILN_DEVICE void apply(const Scoring& scoring, const Tile& tile, int warp, KeyStep keys,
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
  }

 private:
  static KILN_DEVICE int own_row(int warp, int i) { return warp * 16 + lane_index() / 4 + 8 * i; }
  static KILN_DEVICE int key_of(int score) { return score / 4 * 8 + score % 2; }
  static KILN_DEVICE int lane_key(int first_key) { return first_key + lane_index() % 4 * 2; }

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
