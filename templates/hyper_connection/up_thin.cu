// A warp takes four columns of all streams. Lane 4g + q has stream g % 4, the pair of columns g /
// 4, and tokens 2q and 2q + 1 of each eight. All but the down projection's sums is read before the
// wait.
#include "common/memory.cuh"
#include "hyper_connection/thin.cuh"

constexpr int kPieces = kRank / kPieceColumns;
constexpr int kTileBlocks = ceil_div(kHidden, 4 * kWarps);
constexpr int kLaneTokens = 2 * kTokenTiles;

// An odd multiple of 64 bytes a token, so that a quarter warp's two tokens lie in different banks.
using Activations = uint2[kThinTokens][kRank / 4 + 8];

KILN_DEVICE int first_token() { return blockIdx.x / kTileBlocks * kThinTokens; }
KILN_DEVICE int lane_token(int i) {
  return first_token() + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
}

// Every block works them all out. The first also replaces `inject`.
KILN_DEVICE void activate(Activations& activations, const Params& params) {
  constexpr int kQuads = kRank / 4 + 1;
  constexpr int kBatch = 2;
  const int count = min(params.tokens - first_token(), kThinTokens) * kQuads;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kBatch * kThreads) {
    float4 sums[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int index = min(first + i * kThreads, count - 1);
#pragma unroll
      for (int stream = 0; stream < kStreams; ++stream) {
        const float* row = partials_of(params, first_token() + index / kQuads, stream);
        add_to(sums[i], reinterpret_cast<const float4*>(row)[index % kQuads]);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int index = first + i * kThreads, slot = index / kQuads, quad = index % kQuads;
      const float4 x = sums[i];
      if (index >= count) break;
      activations[slot][quad] = {pack(silu(x.x), silu(x.y)), pack(silu(x.z), silu(x.w))};
      if (quad == kQuads - 1 && blockIdx.x % kTileBlocks == 0) {
        store_inject(params, first_token() + slot, x);
      }
    }
  }
}

KILN_DEVICE u32 load_pair_if(bool wanted, const Element* source) {
  return wanted ? *reinterpret_cast<const u32*>(source) : 0;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hyper_connection_up_thin(const __grid_constant__ Params params) {
  __shared__ __align__(16) Activations activations;
  const int g = lane_index() / 4, q = lane_index() % 4;
  const int stream = g % kStreams;
  const int column = (blockIdx.x % kTileBlocks * kWarps + threadIdx.x / 32) * 4 + g / kStreams * 2;
  const bool combines = params.y.data != nullptr;
  const auto exists = [&](int i) { return column < kHidden && lane_token(i) < params.tokens; };

  uint4 weights[kPieces][2];
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      weights[piece][half] =
          stream_chunk_if(column < kHidden, params.up_weight.at(stream * kHidden + column + half) +
                                                piece * kPieceColumns + q * kChunkElements);
    }
  }
  const u32 norm_weight =
      load_pair_if(column < kHidden, params.norm_weight + stream * kHidden + column);
  u32 streams[kLaneTokens], y[kLaneTokens];
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    streams[i] = load_pair_if(exists(i), params.streams.at(lane_token(i), stream) + column);
    y[i] = load_pair_if(exists(i) && combines, params.y.at(lane_token(i)) + column);
  }
  join_kernel_chain();

  float2 factor_and_inject[kLaneTokens];
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    factor_and_inject[i] = *reinterpret_cast<const float2*>(
        partials_of(params, min(lane_token(i), params.tokens - 1), stream) + kFactorPlace);
  }
  activate(activations, params);
  __syncthreads();

#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
    if (first_token() + 8 * tile >= params.tokens) break;
    float logits[2][4] = {};  // two chains, for half the latency
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      multiply_piece(logits[piece % 2], weights[piece],
                     reinterpret_cast<const uint4*>(activations[8 * tile + g])[4 * piece + q]);
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int i = 2 * tile + j;
      const auto [factor, inject] = factor_and_inject[i];
      const u32 updated = combine({streams[i]}, inject, {y[i]}).x;
      float2 sum{};
      add_gated(sum, {logits[0][j] + logits[1][j], logits[0][2 + j] + logits[1][2 + j]}, updated,
                norm_weight, params.norm_offset, factor);
      const u32 mixed = pack(sum_lanes<4, 16>(sum.x), sum_lanes<4, 16>(sum.y));
      if (!exists(i)) continue;
      if (combines)
        *reinterpret_cast<u32*>(params.streams.at(lane_token(i), stream) + column) = updated;
      if (stream == 0) *reinterpret_cast<u32*>(params.out.at(lane_token(i)) + column) = mixed;
    }
  }
}
