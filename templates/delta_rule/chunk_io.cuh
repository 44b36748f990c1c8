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

// Deals the 16-byte chunks of a tile's rows, which are kWidth elements long, to a warp's lanes. A
// round only adds constants to what the lane has in the first, which spares a register for each.
template <int kWidth, int kPitch>
struct TileWalk {
  static constexpr int kLanes = kWidth / kChunkElements;
  static constexpr int kRowStep = 32 / kLanes;
  static constexpr int kRounds = kChunkTokens / kRowStep;

  static KILN_DEVICE int first_row() { return fresh_thread_index() % 32 / kLanes; }
  static KILN_DEVICE int column() { return fresh_thread_index() % kLanes * kChunkElements; }

  static KILN_DEVICE int offset(int round) {
    return first_row() * kPitch + 2 * column() + round * kRowStep * kPitch;
  }

  // Calls action(round, the lane's chunk of the tensor, whether its token exists).
  template <typename Action>
  static KILN_DEVICE void over(const TokenArray& array, const TokenRange& range, int head,
                               int first_column, Action action) {
    const int first = token_of_row(first_row());
    Element* address = at(array, range.token + first, head) + first_column + column();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int later = token_of_row(round * kRowStep);
      action(round, address + later * array.strides[0], later < range.count - first);
    }
  }

  // Tokens beyond the request's end arrive as zeros.
  static KILN_DEVICE void load(int tile, const TokenArray& array, const TokenRange& range, int head,
                               int first_column = 0) {
    over(array, range, head, first_column, [&](int round, const Element* source, bool exists) {
      copy_chunk_async(address_at(tile + offset(round)), source, exists);
    });
  }
};

using KeyWalk = TileWalk<kHeadDim, kKeyPitch>;
using ValueWalk = TileWalk<kColumns, kValuePitch>;

KILN_DEVICE void load_earlier_inputs(const Stage& stage, const Params& params, const Share& share,
                                     const TokenRange& range) {
  const auto place = [&](int i, int c) {
    return stage[Stage::kEarlierInputs] + 2 * (i * kChannels + c);
  };
  const int lane = fresh_thread_index() % 32;
  if (range.position == 0) {
    for (int c = lane; c < kChannels; c += 32) {
      const Channel channel(params, share, c);
#pragma unroll
      for (int i = 0; i < kHistory; ++i) {
        shared_at<Element>(place(i, c)) = channel.input(params, share.request, i - kHistory);
      }
    }
    return;
  }
  for (int c = lane * kChunkElements; c < kChannels; c += 32 * kChunkElements) {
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
  KeyWalk::load(stage[Stage::kQueries], params.qkv[kQ], range, share.head());
  KeyWalk::load(stage[Stage::kKeys], params.qkv[kK], range, share.head());
  if constexpr (!kHeadDecay) {
    KeyWalk::load(stage[Stage::kCarriedKeys], params.gate, range, share.value_head);
  }
  if constexpr (kConvTaps > 0) load_earlier_inputs(stage, params, share, range);
  commit_copies();
}

KILN_DEVICE void load_values(const Stage& stage, const Params& params, const Share& share,
                             const TokenRange& range) {
  ValueWalk::load(stage[Stage::kValues], params.qkv[kV], range, share.value_head,
                  share.first_column);
  commit_copies();
}

// Channel c and the next, in place. `first` is their offset in a tile's first row.
KILN_DEVICE void convolve_pair(const Stage& stage, int c, int first, int pitch) {
  const auto word = [&](int row) { return first + row * pitch; };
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
    const int tile = stage[is_value       ? Stage::kValues
                           : c < kHeadDim ? Stage::kQueries
                                          : Stage::kKeys];
    convolve_pair(stage, c, tile + 2 * column, is_value ? kValuePitch : kKeyPitch);
  }
}

KILN_DEVICE void store_outputs(const Stage& stage, const Params& params, const Share& share,
                               const TokenRange& range) {
  uint4 gates[ValueWalk::kRounds];
  uint4 weight;
  if constexpr (kOutNorm != kNoNorm) {
    static_assert(kOutNorm == kNoNorm || kValueSplits == 1);
    ValueWalk::over(params.out_gate, range, share.value_head, 0,
                    [&](int round, const Element* source, bool exists) {
                      gates[round] = load_chunk_if(exists, source);
                    });
    weight = load_chunk_if(true, params.norm_weight + ValueWalk::column());
  }
  uint4 rows[ValueWalk::kRounds];
#pragma unroll
  for (int round = 0; round < ValueWalk::kRounds; ++round) {
    rows[round] = shared_at<uint4>(stage[Stage::kValues] + ValueWalk::offset(round));
  }
  ValueWalk::over(params.out, range, share.value_head, share.first_column,
                  [&](int round, Element* target, bool exists) {
                    if constexpr (kOutNorm != kNoNorm) {
                      rows[round] = gated_norm(unpack_chunk(rows[round]), gates[round], weight,
                                               params.norm_eps);
                    }
                    store_chunk_if(exists, target, rows[round]);
                  });
}
