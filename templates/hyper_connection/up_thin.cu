// A warp takes four columns of all streams. Lane 4g + q has stream g % 4, the pair of columns g /
// 4, and tokens 2q and 2q + 1 of each eight. All but the down projection's sums is read before the
// wait.
#include "hyper_connection/up_thin_weights.cuh"

constexpr int kTileBlocks = ceil_div(kHidden, 4 * kWarps);
constexpr int kLaneTokens = 2 * kTokenTiles;

// An odd multiple of 64 bytes a token, so that a quarter warp's two tokens lie in different banks.
using Activations = uint2[kThinTokens][kRank / 4 + 8];

KILN_DEVICE int first_token() { return blockIdx.x / kTileBlocks * kThinTokens; }
KILN_DEVICE int lane_token(int i) {
  return first_token() + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
}

// What follows the activations in a token's rows of partials.
struct TokenExtras {
  float4 inject_logits;
  float2 factor_and_inject[kStreams];
};

// Every block works them all out.
KILN_DEVICE void activate(Activations& activations, TokenExtras* extras, const Params& params) {
  constexpr int kQuads = kOutputs / 4;
  constexpr int kBatch = ceil_div(4 * kQuads, kThreads);
  const int count = min(params.tokens - first_token(), kThinTokens) * kQuads;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kBatch * kThreads) {
    uint4 terms[kBatch][kStreams];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int index = first + i * kThreads;
      const float* quad =
          partials_of(params, first_token() + index / kQuads, 0) + index % kQuads * 4;
#pragma unroll
      for (int stream = 0; stream < kStreams; ++stream) {
        terms[i][stream] = stream_chunk_if(index < count, quad + stream * kOutputs);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int index = first + i * kThreads, slot = index / kQuads, quad = index % kQuads;
      if (index >= count) break;
      float4 x{};
#pragma unroll
      for (int stream = 0; stream < kStreams; ++stream) {
        float4 term;
        memcpy(&term, &terms[i][stream], sizeof term);
        add_to(x, term);
        if (quad == kFactorPlace / 4) extras[slot].factor_and_inject[stream] = {term.x, term.y};
      }
      activations[slot][quad] = {activate_pair(x.x, x.y), activate_pair(x.z, x.w)};
      if (quad == kRank / 4) extras[slot].inject_logits = x;
    }
  }
}

KILN_DEVICE u32 load_pair_if(bool wanted, const Element* source) {
  return wanted ? *reinterpret_cast<const u32*>(source) : 0;
}

KILN_DEVICE void store_pair(Element* target, u32 pair) { *reinterpret_cast<u32*>(target) = pair; }

// With kBulk, it leaves half of an SM's registers to a block of the down projection.
extern "C" __global__ void __launch_bounds__(kThreads, kBulk ? 512 / kThreads : 1)
    hyper_connection_up_thin(const __grid_constant__ Params params) {
  __shared__ __align__(16) Activations activations;
  __shared__ TokenExtras extras[kThinTokens];
  const int g = lane_index() / 4, q = lane_index() % 4;
  const int stream = g % kStreams;
  const int column = (blockIdx.x % kTileBlocks * kWarps + threadIdx.x / 32) * 4 + g / kStreams * 2;
  const bool combines = params.y.data != nullptr;
  const auto exists = [&](int i) { return column < kHidden && lane_token(i) < params.tokens; };

  const Weights<kBulk> weights(params.up_weight, stream, column);
  const u32 norm_weight =
      load_pair_if(column < kHidden, params.norm_weight + stream * kHidden + column);
  u32 streams[kLaneTokens], y[kLaneTokens];
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    streams[i] = load_pair_if(exists(i), params.streams.at(lane_token(i), stream) + column);
    y[i] = load_pair_if(exists(i) && combines, params.y.at(lane_token(i)) + column);
  }
  join_kernel_chain();
  activate(activations, extras, params);
  __syncthreads();
  weights.wait();

#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
    if (first_token() + 8 * tile >= params.tokens) break;
    float logits[2][4] = {};  // two chains, for half the latency
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      weights.multiply(logits[piece % 2], piece,
                       reinterpret_cast<const uint4*>(activations[8 * tile + g])[4 * piece + q]);
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int i = 2 * tile + j;
      const auto [factor, inject] = extras[8 * tile + 2 * q + j].factor_and_inject[stream];
      const u32 updated = combine({streams[i]}, inject, {y[i]}).x;
      float2 sum{};
      add_gated(sum, {logits[0][j] + logits[1][j], logits[0][2 + j] + logits[1][2 + j]}, updated,
                norm_weight, factor);
      const u32 mixed = pack(sum_lanes<4, 16>(sum.x), sum_lanes<4, 16>(sum.y));
      if (!exists(i)) continue;
      if (combines) store_pair(params.streams.at(lane_token(i), stream) + column, updated);
      if (stream == 0) store_pair(params.out.at(lane_token(i)) + column, mixed);
    }
  }
  const int token = first_token() + threadIdx.x;
  if (blockIdx.x % kTileBlocks == 0 && threadIdx.x < kThinTokens && token < params.tokens) {
    store_inject(params, token, extras[threadIdx.x].inject_logits);
  }
}
