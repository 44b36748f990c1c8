// Combine, and the down and inject projections, in one pass over the streams. A block takes a tile
// of tokens and one stream, or with fewer tokens a part of one. It leaves its sums, and the
// stream's squares, to activate.cu.
#pragma once

#include "hyper_connection/combine.cuh"
#include "hyper_connection/tile.cuh"

constexpr int kOutputs = kRank + kExtraOutputs;
constexpr int kWeightBytes = kOutputs * kPanelRowBytes;

struct Task {
  int stream;
  int split;
  int first_token;
  int steps;
  int first_column;

  KILN_DEVICE explicit Task(const Params& params)
      : stream(blockIdx.x % kStreams),
        split(blockIdx.x / kStreams % params.splits),
        first_token(blockIdx.x / kStreams / params.splits * kTileTokens),
        steps(min(params.split_steps, kHidden / kStepColumns - split * params.split_steps)),
        first_column(split * params.split_steps * kStepColumns) {}

  KILN_DEVICE int column(int step) const { return first_column + step * kStepColumns; }

  // Eight neighbouring threads take a row of a step, a chunk each.
  KILN_DEVICE int chunk_column(int step) const {
    return column(step) + threadIdx.x % 8 * kChunkElements;
  }

  KILN_DEVICE uint4 load_norm_weight(const Params& params, int step) const {
    return load_chunk_if(step < steps,
                         params.norm_weight + u32(stream * kHidden + chunk_column(step)));
  }

  KILN_DEVICE float* partials(const Params& params, i64 token) const {
    return params.partials + ((token * kStreams + stream) * params.splits + split) * kOutputs;
  }
};

// The rows of the tile whose chunks a thread turns into operands.
template <int kPasses, int kSpacing>
struct TokenRows {
  int first_row;
  float inject[kPasses];
  float squares[kPasses] = {};

  KILN_DEVICE TokenRows(const Params& params, const Task& task, int first) : first_row(first) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool combines = token(task, pass) < params.tokens && params.y.data != nullptr;
      inject[pass] = combines ? params.inject.at(token(task, pass))[task.stream] : 0;
    }
  }

  KILN_DEVICE int row(int pass) const { return first_row + pass * kSpacing; }
  KILN_DEVICE int token(const Task& task, int pass) const { return task.first_token + row(pass); }

  // The swizzle repeats after eight rows.
  KILN_DEVICE u32 offset(int pass) const {
    const int rows = pass * kSpacing;
    return swizzled(first_row + rows % 8, threadIdx.x % 8) + rows / 8 * 8 * kPanelRowBytes;
  }

  KILN_DEVICE void store_streams(const Params& params, const Task& task, int step,
                                 const uint4 (&chunks)[kPasses]) const {
    if (params.y.data == nullptr) return;
    Element* target = params.streams.at(token(task, 0), task.stream) + task.chunk_column(step);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, target += kSpacing * params.streams.token_stride) {
      store_chunk_if(token(task, pass) < params.tokens, target, chunks[pass]);
    }
  }

  KILN_DEVICE void store_squares(const Params& params, const Task& task) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const float sum = sum_lanes<1, 8>(squares[pass]);
      if (token(task, pass) < params.tokens && threadIdx.x % 8 == 0) {
        task.partials(params, token(task, pass))[kRank + kStreams] = sum;
      }
    }
  }
};

// The warp's kCount accumulated outputs from `first` on, short of `end`.
template <int kCount>
KILN_DEVICE void store_sums(const float* sums, const Params& params, const Task& task, int first,
                            int end) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = task.first_token + accumulator_row() + 8 * half;
    if (token >= params.tokens) continue;
    float* partials = task.partials(params, token);
#pragma unroll
    for (int tile = 0; tile < kCount / 8; ++tile) {
      const int output = first + 8 * tile + 2 * (lane_index() % 4);
      if (output >= end) continue;
      *reinterpret_cast<float2*>(partials + output) = {sums[4 * tile + 2 * half],
                                                       sums[4 * tile + 2 * half + 1]};
    }
  }
}
