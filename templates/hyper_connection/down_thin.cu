// A block takes kThinOutputs outputs over one whole stream, so it knows the RMS and nothing needs
// adding up between the projections. Every block of a stream combines it, and none stores it.
#include "common/memory.cuh"
#include "hyper_connection/thin.cuh"

constexpr int kOutputTiles = kRank / kThinOutputs + 1;  // the last is the inject weight's
constexpr int kPieces = ceil_div(kHidden / kPieceColumns, kWarps);         // of one warp
constexpr int kBatch = ceil_div(kPieces, ceil_div(kPieces, kMostPieces));  // loaded together

struct Task {
  int stream = blockIdx.x % kStreams;
  int first_output = blockIdx.x / kStreams % kOutputTiles * kThinOutputs;
  int first_token = blockIdx.x / kStreams / kOutputTiles * kThinTokens;

  // Null for a row that the inject weight lacks.
  KILN_DEVICE const Element* weight_row(const Params& params, int row) const {
    if (first_output < kRank) return params.down_weight.at(first_output + row) + stream * kHidden;
    if (row >= kStreams || params.inject_weight.data == nullptr) return nullptr;
    return params.inject_weight.at(row) + stream * kHidden;
  }
};

KILN_DEVICE int column_of(int piece) {
  return (piece * kWarps + threadIdx.x / 32) * kPieceColumns + lane_index() % 4 * kChunkElements;
}

struct Sums {
  float outputs[kTokenTiles][4] = {};
  float squares[kTokenTiles] = {};

  KILN_DEVICE void add_batch(const Params& params, const Task& task, int first_piece) {
    uint4 weights[kBatch][2], norm_weight[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int column = column_of(first_piece + i);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Element* row = task.weight_row(params, lane_index() / 4 + 8 * half);
        weights[i][half] = stream_chunk_if(row != nullptr && column < kHidden, row + column);
      }
      norm_weight[i] =
          stream_chunk_if(column < kHidden, params.norm_weight + task.stream * kHidden + column);
    }
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      if (tile > 0 && task.first_token + 8 * tile >= params.tokens) break;
      const int token = task.first_token + 8 * tile + lane_index() / 4;
      const bool exists = token < params.tokens;
      const bool combines = exists && params.y.data != nullptr;
      const float inject = combines ? params.inject.at(token)[task.stream] : 0;
      uint4 streams[kBatch], y[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = column_of(first_piece + i);
        streams[i] = stream_chunk_if(exists && column < kHidden,
                                     params.streams.at(token, task.stream) + column);
        y[i] = stream_chunk_if(combines && column < kHidden, params.y.at(token) + column);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        multiply_piece(outputs[tile], weights[i],
                       weigh(combine(streams[i], inject, y[i]), norm_weight[i], squares[tile]));
      }
    }
  }
};

KILN_DEVICE void store_warp_sums(WarpSums<kThinTokens>& shared, const Sums& sums) {
  const int g = lane_index() / 4, q = lane_index() % 4;
#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      shared[8 * tile + 2 * q + i % 2][g + 8 * (i / 2)] = sums.outputs[tile][i];
    }
    const float squares = sum_lanes<1, 4>(sums.squares[tile]);
    if (q == 0) shared[8 * tile + g][kThinOutputs] = squares;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hyper_connection_down_thin(const __grid_constant__ Params params) {
  static_assert(kThreads >= kThinTokens * kThinOutputs);
  __shared__ WarpSums<kThinTokens> of_warps[kWarps];
  const Task task;
  join_kernel_chain();

  Sums sums;
#pragma unroll 1
  for (int piece = 0; piece < kPieces; piece += kBatch) sums.add_batch(params, task, piece);

  // This thread's share of the block's results.
  const int slot = threadIdx.x / kThinOutputs, row = threadIdx.x % kThinOutputs;
  const int token = task.first_token + slot;
  const bool stores = slot < kThinTokens && token < params.tokens;
  const bool combines = stores && params.y.data != nullptr;
  const float inject = combines ? params.inject.at(token)[task.stream] : 0;
  store_warp_sums(of_warps[threadIdx.x / 32], sums);
  __syncthreads();

  const int place = task.first_output + row;
  if (!stores || place >= kOutputs) return;
  partials_of(params, token, task.stream)[place] =
      add_up(of_warps, slot, row, place, inject, params.norm_eps);
}
