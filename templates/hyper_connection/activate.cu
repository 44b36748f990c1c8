// Between the projections: adds up the splits in a fixed order, divides each stream's sums by its
// RMS, and applies SiLU, or for the inject gates a sigmoid. Neighbouring lanes take four outputs of
// one token: a lane for each stream, kSplitLanes times over.
#include "hyper_connection/gate.cuh"

constexpr int kOutputs = kRank + kExtraOutputs;
constexpr int kQuads = kRank / 4 + 1;
constexpr int kLanes = kStreams * kSplitLanes;

// Each 16 pairs are transposed as 4 x 4, which makes a lane's A registers of two steps one chunk.
KILN_DEVICE int place_of_pair(int pair) { return pair / 16 * 16 + pair % 4 * 4 + pair % 16 / 4; }

// Without a count of blocks, ptxas saves registers by waiting for each load in turn.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hyper_connection_activate(const __grid_constant__ Params params) {
  // Against the rule, so that both projections' weights load at once. The up projection reads
  // nothing else before its own wait, and the down projection has made sure of the weights.
  let_next_kernel_start();
  wait_for_previous_kernel();
  const u64 index = (u64{blockIdx.x} * kThreads + threadIdx.x) / kLanes;
  const bool exists = index / kQuads < params.tokens;
  const i64 token = exists ? index / kQuads : 0;
  const int quad = index % kQuads;
  const int lane = threadIdx.x % kLanes;

  const float* partials =
      params.partials + (token * kStreams + lane % kStreams) * params.splits * kOutputs;
  float4 sums{};
  float squares = 0;
#pragma unroll 1
  for (int first = lane / kStreams; first < params.splits; first += kSplitLanes * kSplitLanes) {
#pragma unroll
    for (int i = 0; i < kSplitLanes; ++i) {
      const int split = first + i * kSplitLanes;
      const float* row = partials + min(split, params.splits - 1) * kOutputs;
      const float4 terms = reinterpret_cast<const float4*>(row)[quad];
      const float square = row[kRank + kStreams];
      add_to(sums, split < params.splits ? terms : float4{});
      squares += split < params.splits ? square : 0;
    }
  }
  const float factor = inverse_rms<kHidden>(sum_lanes<kStreams, kLanes>(squares), params.norm_eps);
  const auto mean = [&](float sum) { return sum_lanes<1, kLanes>(sum * factor) / kStreams; };
  const float4 x = {mean(sums.x), mean(sums.y), mean(sums.z), mean(sums.w)};

  if (!exists) return;
  if (quad == 0 && lane < kStreams) params.inverse_rms[token * kStreams + lane] = factor;
  if (lane != 0) return;
  if (quad < kRank / 4) {
    u32* pairs = params.activations + token * (kRank / 2);
    pairs[place_of_pair(2 * quad)] = pack(silu(x.x), silu(x.y));
    pairs[place_of_pair(2 * quad + 1)] = pack(silu(x.z), silu(x.w));
  } else {
    store_inject(params, token, x);
  }
}
