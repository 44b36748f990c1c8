// Between the projections: adds up the splits in a fixed order, divides each stream's sums by its
// RMS, and applies SiLU, or for the inject gates a sigmoid. kSplitLanes neighbouring lanes take
// four outputs of one token.
#include "hyper_connection/gate.cuh"

constexpr int kOutputs = kRank + kExtraOutputs;
constexpr int kQuads = kRank / 4 + 1;
constexpr int kBatch = kSplitLanes > 1 ? 3 : 1;  // splits that a lane loads together

// Each 16 pairs are transposed as 4 x 4, which makes a lane's A registers of two steps one chunk.
KILN_DEVICE int place_of_pair(int pair) { return pair / 16 * 16 + pair % 4 * 4 + pair % 16 / 4; }

// Without a count of blocks, ptxas saves registers by waiting for each load in turn.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hyper_connection_activate(const __grid_constant__ Params params) {
  // Against the rule, so that both projections' weights load at once. The up projection reads
  // nothing else before its own wait, and the down projection has made sure of the weights.
  let_next_kernel_start();
  wait_for_previous_kernel();
  const u64 index = (u64{blockIdx.x} * kThreads + threadIdx.x) / kSplitLanes;
  const bool exists = index / kQuads < params.tokens;
  const i64 token = exists ? index / kQuads : 0;
  const int quad = index % kQuads;
  const int lane = threadIdx.x % kSplitLanes;

  const float* partials = params.partials + token * kStreams * params.splits * kOutputs;
  float4 sums[kStreams] = {};
  float squares[kStreams] = {};
#pragma unroll 1
  for (int first = lane; first < params.splits; first += kBatch * kSplitLanes) {
#pragma unroll
    for (int i = 0; i < kBatch * kStreams; ++i) {
      const int split = first + i / kStreams * kSplitLanes, stream = i % kStreams;
      const float* row =
          partials + (stream * params.splits + min(split, params.splits - 1)) * kOutputs;
      const float4 terms = reinterpret_cast<const float4*>(row)[quad];
      const float square = row[kRank + kStreams];
      add_to(sums[stream], split < params.splits ? terms : float4{});
      squares[stream] += split < params.splits ? square : 0;
    }
  }
  const auto total = [](float term) { return sum_lanes<1, kSplitLanes>(term); };
  float factors[kStreams];
  float4 x{};
#pragma unroll
  for (int stream = 0; stream < kStreams; ++stream) {
    const float factor = inverse_rms<kHidden>(total(squares[stream]), params.norm_eps) / kStreams;
    const float4& sum = sums[stream];
    add_to(x, {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor});
    factors[stream] = factor;
  }
  x = {total(x.x), total(x.y), total(x.z), total(x.w)};

  if (!exists || lane != 0) return;
  if (quad < kRank / 4) {
    u32* pairs = params.activations + token * (kRank / 2);
    pairs[place_of_pair(2 * quad)] = activate_pair(x.x, x.y);
    pairs[place_of_pair(2 * quad + 1)] = activate_pair(x.z, x.w);
  } else {
    reinterpret_cast<float4*>(params.factors)[token] = {factors[0], factors[1], factors[2],
                                                        factors[3]};
    store_inject(params, token, x);
  }
}
