// What a stage's warp moves: inputs into the stage, through the convolution, and outputs back out.
#pragma once

#include "delta_rule/chunk_stage.cuh"

struct TokenRange {
  int position;  // of the first, in its request
  int token;     // and in the batch
  int count;     // 0 or less beyond the request's end

  KILN_DEVICE TokenRange(const Request& request, int chunk)
      : position(chunk * kChunkTokens),
        token(request.first_token + position),
        count(request.length - position) {}
};

// Deals the 16-byte chunks of a tile's rows, which are kWidth elements long, to a warp's lanes.
template <int kWidth>
struct TileWalk {
  static constexpr int kLanes = kWidth / kChunkElements;
  static constexpr int kRounds = kChunkTokens * kLanes / 32;
  static constexpr int kTokenStep = 32 / kLanes;

  static KILN_DEVICE int token(int round) { return round * kTokenStep + lane_index() / kLanes; }
  static KILN_DEVICE int chunk() { return lane_index() % kLanes; }

  // Calls action(round, address) with the lane's chunk of each round.
  template <typename Action>
  static KILN_DEVICE void over(const TokenArray& array, const TokenRange& range, int head,
                               int first_column, Action action) {
    Element* address =
        at(array, range.token + token(0), head) + first_column + chunk() * kChunkElements;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      action(round, address);
      address += kTokenStep * array.strides[0];
    }
  }
};

using KeyWalk = TileWalk<kHeadDim>;
using ValueWalk = TileWalk<kColumns>;

KILN_DEVICE int value_chunk(const Stage& stage, int round) {
  return stage[Stage::kValues] + row_of_token(ValueWalk::token(round)) * kValuePitch +
         16 * ValueWalk::chunk();
}

// Tokens beyond the request's end arrive as zeros.
KILN_DEVICE void load_key_tile(int tile, const TokenArray& array, const TokenRange& range,
                               int head) {
  KeyWalk::over(array, range, head, 0, [&](int round, const Element* source) {
    const int token = KeyWalk::token(round);
    copy_chunk_async(address_at(tile + key_chunk(row_of_token(token), KeyWalk::chunk())), source,
                     token < range.count);
  });
}

KILN_DEVICE void load_earlier_inputs(const Stage& stage, const Params& params, const Share& share,
                                     const TokenRange& range) {
  const auto place = [&](int i, int c) {
    return stage[Stage::kEarlierInputs] + 2 * (i * kChannels + c);
  };
  if (range.position == 0) {
    for (int c = lane_index(); c < kChannels; c += 32) {
      const Channel channel(params, share, c);
#pragma unroll
      for (int i = 0; i < kHistory; ++i) {
        shared_at<Element>(place(i, c)) = channel.input(params, share.request, i - kHistory);
      }
    }
    return;
  }
  for (int c = lane_index() * kChunkElements; c < kChannels; c += 32 * kChunkElements) {
    const Channel channel(params, share, c);
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      copy_chunk_async(address_at(place(i, c)),
                       channel.inputs + (range.position - kHistory + i) * channel.token_stride,
                       true);
    }
  }
}

// All but the values, whose tile may still hold the last chunk's output.
KILN_DEVICE void load_keys(const Stage& stage, const Params& params, const Share& share,
                           const TokenRange& range) {
  load_key_tile(stage[Stage::kQueries], params.qkv[kQ], range, share.head());
  load_key_tile(stage[Stage::kKeys], params.qkv[kK], range, share.head());
  if constexpr (!kHeadDecay) {
    load_key_tile(stage[Stage::kCarriedKeys], params.gate, range, share.value_head);
  }
  if constexpr (kConvTaps > 0) load_earlier_inputs(stage, params, share, range);
  commit_copies();
}

KILN_DEVICE void load_values(const Stage& stage, const Params& params, const Share& share,
                             const TokenRange& range) {
  ValueWalk::over(params.qkv[kV], range, share.value_head, share.first_column,
                  [&](int round, const Element* source) {
                    copy_chunk_async(address_at(value_chunk(stage, round)), source,
                                     ValueWalk::token(round) < range.count);
                  });
  commit_copies();
}

// A stage cannot take its next chunk before its last is finished, but L2 can.
KILN_DEVICE void prefetch_inputs(const Params& params, const Share& share,
                                 const TokenRange& range) {
  constexpr int kLineElements = 64;
  const int column = lane_index() / kChunkTokens * kLineElements;
  if (lane_index() % kChunkTokens >= range.count) return;
  const int token = range.token + lane_index() % kChunkTokens;
  if (column < kHeadDim) {
    prefetch_to_l2(at(params.qkv[kQ], token, share.head()) + column);
    prefetch_to_l2(at(params.qkv[kK], token, share.head()) + column);
    prefetch_to_l2(at(params.gate, token, share.value_head) + (kHeadDecay ? 0 : column));
    prefetch_to_l2(at(params.beta, token, share.value_head));
  }
  if (column < kColumns) {
    prefetch_to_l2(at(params.qkv[kV], token, share.value_head) + share.first_column + column);
    if (kOutNorm != kNoNorm) prefetch_to_l2(at(params.out_gate, token, share.value_head) + column);
  }
}

// Channel c and the next, in place. `word` gives their offset in a row.
template <typename Word>
KILN_DEVICE void convolve_pair(const Stage& stage, int c, Word word) {
  float weights[2][kHistory + 1];
  float inputs[2][kHistory + kChunkTokens];
#pragma unroll
  for (int tap = 0; tap < kConvTaps; ++tap) {
    const float2 pair = shared_at<float2>(kConvWeights + 4 * (tap * kChannels + c));
    weights[0][tap] = pair.x;
    weights[1][tap] = pair.y;
  }
#pragma unroll
  for (int i = 0; i < kHistory + kChunkTokens; ++i) {
    const int earlier = stage[Stage::kEarlierInputs] + 2 * (i * kChannels + c);
    const float2 pair =
        unpack(shared_at<u32>(i < kHistory ? earlier : word(row_of_token(i - kHistory))));
    inputs[0][i] = pair.x;
    inputs[1][i] = pair.y;
  }
#pragma unroll
  for (int t = 0; t < kChunkTokens; ++t) {
    const auto result = [&](int i) {
      return convolve([&](int tap) { return inputs[i][t + tap]; },
                      [&](int tap) { return weights[i][tap]; });
    };
    shared_at<u32>(word(row_of_token(t))) = pack(result(0), result(1));
  }
}

KILN_DEVICE void convolve_inputs(const Stage& stage) {
#pragma unroll 1
  for (int c = 2 * lane_index(); c < kChannels; c += 64) {
    const bool is_value = c >= 2 * kHeadDim;
    const int column = is_value ? c - 2 * kHeadDim : c % kHeadDim;
    const int tile = stage[is_value ? Stage::kValues : c < kHeadDim ? Stage::kQueries : Stage::kKeys];
    const int pitch = is_value ? kValuePitch : 2 * kHeadDim;
    const int swizzle = is_value ? 0 : 16;
    convolve_pair(stage, c,
                  [&](int row) { return tile + row * pitch + (2 * column ^ row % 8 * swizzle); });
  }
}

KILN_DEVICE void store_outputs(const Stage& stage, const Params& params, const Share& share,
                               const TokenRange& range) {
  const auto exists = [&](int round) { return ValueWalk::token(round) < range.count; };
  uint4 gates[ValueWalk::kRounds];
  uint4 weight;
  if constexpr (kOutNorm != kNoNorm) {
    static_assert(kOutNorm == kNoNorm || kValueSplits == 1);
    ValueWalk::over(params.out_gate, range, share.value_head, 0,
                    [&](int round, const Element* source) {
                      gates[round] = load_chunk_if(exists(round), source);
                    });
    weight = load_chunk_if(true, params.norm_weight + ValueWalk::chunk() * kChunkElements);
  }
  uint4 rows[ValueWalk::kRounds];
#pragma unroll
  for (int round = 0; round < ValueWalk::kRounds; ++round) {
    rows[round] = shared_at<uint4>(value_chunk(stage, round));
  }
  ValueWalk::over(params.out, range, share.value_head, share.first_column,
                  [&](int round, Element* target) {
                    if constexpr (kOutNorm != kNoNorm) {
                      rows[round] = gated_norm(unpack_chunk(rows[round]), gates[round], weight,
                                               params.norm_eps);
                    }
                    store_chunk_if(exists(round), target, rows[round]);
                  });
}
