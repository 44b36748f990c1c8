// One warp's attention over its keys of a unit.
//
// The products are transposed, S' = K Q' and O' = V' P', which puts keys on the MMA's long side and
// pads the query rows only to 8. In each tile of 8 rows a lane holds two: 2 * (lane % 4) and the
// next. FP8 values widen in registers as even and odd bytes, which permutes dimensions within 16.
#pragma once

#include "attention/decode_load.cuh"
#include "common/mma.cuh"

constexpr bool kFp8Kv = kKvFormat != kElementFormat;
constexpr int kRowTiles = kRows / 8;
constexpr int kTilesPerLoad = 2 / kKvBytes;  // of 16 dimensions, in 32 bytes of a key
constexpr int kKeyLoads = KRows::kChunks / 2;
constexpr int kValueLoads = VRows::kChunks / 2;

struct WarpAttention {
  const DecodeParams& params;
  const int warp;
  ScoreRule rule;
  uint2 q[kRowTiles][kQueriesInRegisters ? kKeyLoads * kTilesPerLoad : 1];
  float out[kRowTiles][kValueLoads * kTilesPerLoad][4] = {};
  RowSoftmax rows[kRowTiles][2];  // denominators are over this lane's keys only
  float slopes[kRowTiles][2];
  MaskRow mask_rows[kRowTiles][2];
  ScoreRow score_rows[kRowTiles][2];
  // With a scale for each token: the largest of V's so far. `out` counts in this unit, since
  // probabilities times the scales themselves could leave fp16's range.
  float v_unit = 1e-30f;

  KILN_DEVICE WarpAttention(const DecodeParams& params, int warp, const Cursor& cursor)
      : params(params),
        warp(warp),
        rule(ScoreRule::of(params.scoring, cursor.request_index,
                           cursor.unit().first_kv_head + head_of_warp(warp))) {
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const QueryRow query = own_query(cursor, i / 2, i % 2);
      slopes[i / 2][i % 2] = ScoreRule::slope_of(params.scoring, query.head);
      mask_rows[i / 2][i % 2].open(params.scoring, query);
      score_rows[i / 2][i % 2].open(params.scoring, query, rule.natural_scale());
    }
  }

  // For the whole block. The stage's queries may be overwritten after its next barrier.
  KILN_DEVICE void read_queries(const unsigned char* queries) {
    if constexpr (kQueriesInRegisters) {
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
#pragma unroll
        for (int dim = 0; dim < kKeyLoads * kTilesPerLoad; ++dim) {
          q[tile][dim] = query_pairs(queries, tile, dim);
        }
      }
    } else {
      for (int i = threadIdx.x; i < kQueriesBytes / 16; i += kThreads) {
        reinterpret_cast<uint4*>(kept_queries())[i] = reinterpret_cast<const uint4*>(queries)[i];
      }
    }
  }

  KILN_DEVICE void attend(const Cursor& cursor, WarpStage stage) {
    const int lane = lane_index();
    float scores[kRowTiles][4] = {};
#pragma unroll
    for (int load = 0; load < kKeyLoads; ++load) {
      u32 k[4];
      load_matrices(k, stage.k() + KRows::offset(lane % 16, 2 * load + lane / 16));
#pragma unroll
      for (int half = 0; half < kTilesPerLoad; ++half) {
        const Operand a = operand(k, half, false);
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          const int dim = load * kTilesPerLoad + half;
          const uint2 pairs = kQueriesInRegisters ? q[tile][kQueriesInRegisters ? dim : 0]
                                                  : query_pairs(kept_queries(), tile, dim);
          const u32 b[2] = {pairs.x, pairs.y};
          mma(scores[tile], a.registers, b);
        }
      }
    }

    float v_weights[2] = {1.0f, 1.0f};
    if constexpr (kTokenScales) weigh_values(stage, v_weights);
    u32 probabilities[kRowTiles][2];
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      make_exponents(scores[tile], cursor, stage, tile);
      raise_maximum(scores[tile], tile);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float first = fast_exp2(scores[tile][2 * half] - rows[tile][0].maximum);
        const float second = fast_exp2(scores[tile][2 * half + 1] - rows[tile][1].maximum);
        rows[tile][0].denominator += first;
        rows[tile][1].denominator += second;
        probabilities[tile][half] =
            transpose_matrix(pack(first * v_weights[half], second * v_weights[half]));
      }
    }

    const int v_row = kFp8Kv ? lane % 16 : lane % 8 + lane / 16 * 8;
    const int v_chunk = kFp8Kv ? lane / 16 : lane / 8 % 2;
#pragma unroll
    for (int load = 0; load < kValueLoads; ++load) {
      u32 v[4];
      load_matrices_transposed(v, stage.v() + VRows::offset(v_row, 2 * load + v_chunk));
#pragma unroll
      for (int half = 0; half < kTilesPerLoad; ++half) {
        const Operand a = operand(v, half, true);
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          mma(out[tile][load * kTilesPerLoad + half], a.registers, probabilities[tile]);
        }
      }
    }
  }

  // Writes a tile as the stage's 8 partial rows.
  KILN_DEVICE void spill_tile(int tile, WarpStage stage) const {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float* row = stage.partial_row(own_row(0, i));
      float* first = row + lane / 4 * (kFp8Kv ? 2 : 1);
#pragma unroll
      for (int eighth = 0; eighth < kValueDim / 8; ++eighth) {
        first[eighth / 2 * 16 + eighth % 2 * (kFp8Kv ? 1 : 8)] =
            out[tile][eighth / 2][eighth % 2 * 2 + i] * (kTokenScales ? v_unit : 1.0f);
      }
      float total = rows[tile][i].denominator;
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2) {
        total += __shfl_xor_sync(kAllLanes, total, distance);
      }
      if (lane < 4) softmax_of(row) = {rows[tile][i].maximum, total};
    }
  }

 private:
  struct Operand {
    u32 registers[4];
  };

  static KILN_DEVICE int own_row(int tile, int i) { return tile * 8 + lane_index() % 4 * 2 + i; }

  KILN_DEVICE QueryRow own_query(const Cursor& cursor, int tile, int i) const {
    const Request& request = cursor.request;
    const RowPlace place = cursor.unit().place(head_of_warp(warp), own_row(tile, i));
    return {place.request, request.q_len, request.kv_len,
            place.head,    place.token,   request.position(place.token - request.q_begin)};
  }

  // The B operand for 16 dimensions, ordered as the keys' are.
  KILN_DEVICE uint2 query_pairs(const unsigned char* queries, int tile, int dim) const {
    const int quad = lane_index() % 4;
    const int row = head_of_warp(warp) * kRows + tile * 8 + lane_index() / 4;
    const auto word = [&](int chunk, int index) {
      return reinterpret_cast<const u32*>(queries + QRows::offset(row, chunk))[index];
    };
    if constexpr (kQFormat != kElementFormat) {
      const WidenedBytes widened = widen<kE4m3>(word(dim, quad));
      return {widened.even, widened.odd};
    } else if constexpr (kFp8Kv) {
      const u32 low = word(2 * dim + quad / 2, quad % 2 * 2);
      const u32 high = word(2 * dim + quad / 2, quad % 2 * 2 + 1);
      return {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)};
    } else {
      return {word(2 * dim, quad), word(2 * dim + 1, quad)};
    }
  }

  // In K, even and odd bytes are the two halves of the sum; in V, the two halves of the rows.
  static KILN_DEVICE Operand operand(const u32* loaded, int half, bool is_value) {
    if constexpr (kFp8Kv) {
      const WidenedBytes low = widen<kKvFormat>(loaded[2 * half]);
      const WidenedBytes high = widen<kKvFormat>(loaded[2 * half + 1]);
      if (is_value) return {{low.even, low.odd, high.even, high.odd}};
      return {{low.even, high.even, low.odd, high.odd}};
    } else {
      return {{loaded[0], loaded[1], loaded[2], loaded[3]}};
    }
  }

  KILN_DEVICE void make_exponents(float* scores, const Cursor& cursor, WarpStage stage, int tile) {
    const Scoring& scoring = params.scoring;
    const Request& request = cursor.request;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = u32(cursor.unit().first_row + own_row(tile, i % 2)) / kGroup;
      const int position = request.position(token);
      const int key_row = lane_index() / 4 + i / 2 * 8;
      const int key = kSparse ? stage.notes().keys[key_row]
                              : cursor.first_key() + key_offset_of_warp(warp) + key_row;
      bool visible = (!kLocal || key >= first_visible_key(position)) &&
                     key < visible_keys_end(position, request.kv_len);
      if (uses_tree(scoring, request.q_len) && visible && token < request.q_len) {
        visible = !tree_hides(scoring, request.q_begin + token, key - request.position(0));
      }
      const float dot = kTokenScales ? scores[i] * stage.notes().k_scales[key_row] : scores[i];
      float shaped = rule.shape(scoring, dot, slopes[tile][i % 2], position - key);
      // With four scores to a lane, asking whether a step is full or steady would cost more.
      const QueryRow query = own_query(cursor, tile, i % 2);
      if constexpr (kMaskCode) visible &= mask_rows[tile][i % 2].sees(scoring, query, {key, 0});
      if constexpr (kScoreCode) {
        ScoreRow& row = score_rows[tile][i % 2];
        shaped = row.shape(dot, row.terms(scoring, query, {key, 0}));
      }
      scores[i] = visible ? shaped * rule.last_factor(scoring) : minus_infinity();
    }
  }

  KILN_DEVICE void weigh_values(WarpStage stage, float* weights) {
    const float* scales = stage.notes().v_scales + lane_index() / 4;
    // Floats that are not negative order as their bits do.
    const float largest = __uint_as_float(
        __reduce_max_sync(kAllLanes, __float_as_uint(fmaxf(fabsf(scales[0]), fabsf(scales[8])))));
    if (largest > v_unit) {
      const float factor = v_unit * fast_reciprocal(largest);
      v_unit = largest;
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
#pragma unroll
        for (int i = 0; i < 4 * kValueLoads * kTilesPerLoad; ++i) out[tile][i / 4][i % 4] *= factor;
      }
    }
    weights[0] = scales[0] * fast_reciprocal(v_unit);
    weights[1] = scales[8] * fast_reciprocal(v_unit);
  }

  KILN_DEVICE void raise_maximum(const float* scores, int tile) {
    float top[2] = {fmaxf(scores[0], scores[2]), fmaxf(scores[1], scores[3])};
    const auto outgrown = [&](int i) { return top[i] > rows[tile][i].maximum + kMaximumSlack; };
    if (!__any_sync(kAllLanes, outgrown(0) || outgrown(1))) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2) {
        top[i] = fmaxf(top[i], __shfl_xor_sync(kAllLanes, top[i], distance));
      }
      RowSoftmax& row = rows[tile][i];
      const float raised = outgrown(i) ? top[i] : row.maximum;
      const float factor = fast_exp2(row.maximum - raised);
      row = {raised, row.denominator * factor};
#pragma unroll
      for (float* values : out[tile]) {
        values[i] *= factor;
        values[i + 2] *= factor;
      }
    }
  }
};
