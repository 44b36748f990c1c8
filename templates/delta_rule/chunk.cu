// The recurrence 16 tokens at a time, for prompts. With G the running sum of the log decays in a
// chunk, G_C its last row, and S the state [key channels, value channels]:
//
//   Q+ = Q exp(G)   K+ = K exp(G)   Kc = K exp(G_C - G)
//   L_ij = beta_i k_i.k_j exp(G_i - G_j) for j < i     M_ij = q_i.k_j exp(G_i - G_j) for j <= i
//   T = (I + L)^-1 diag(beta)
//   U = T (V - K+ S)     O = Q+ S + M U     S = exp(G_C) S + Kc' U
//
// Only the last line needs the state. So each stage has a warp of its own, which works out the rest
// for its chunk, and the state warps go round the stages. Nothing but inputs and outputs touches
// global memory. An item is a request's value head, or with few of those, some of its columns.
#include "delta_rule/chunk_prepare.cuh"
#include "delta_rule/chunk_state.cuh"

KILN_DEVICE void load_item_constants(const Params& params, const Share& share) {
  const float slope = Gate(params, params.a_log[share.value_head]).slope;
  for (int c = threadIdx.x; c < (kHeadDecay ? 1 : kHeadDim); c += kThreads) {
    shared_at<float>(kGateBiases + 4 * c) = slope * at(params.gate_bias, share.value_head)[c];
  }
  for (int c = threadIdx.x; c < kChannels; c += kThreads) {
#pragma unroll
    for (int tap = 0; tap < kConvTaps; ++tap) {
      shared_at<float>(kConvWeights + 4 * (tap * kChannels + c)) =
          to_float(Channel(params, share, c).weight(params, tap));
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    delta_rule_chunk(const __grid_constant__ Params params) {
  constexpr int kRequestItems = kValueHeads * kValueSplits;
  if (threadIdx.x < kStages) {
    const Stage stage{static_cast<int>(threadIdx.x)};
    stage.prepared().init(1);
    stage.finished().init(kStateWarps);
  }
  join_kernel_chain();

  const int warp = warp_index();
  const int items = params.queue->requests * kRequestItems;
  u32 parities = 0;
  for (int item = blockIdx.x; item < items; item = shared_at<int>(kNextItem)) {
    const Share share{Request(params.batch, params.queued_requests[item / kRequestItems]),
                      item % kRequestItems / kValueSplits, item % kValueSplits * kColumns};
    load_item_constants(params, share);
    __syncthreads();
    if (warp < kStateWarps) {
      carry_state(warp, params, share, parities);
    } else {
      prepare_chunks({warp - kStateWarps}, params, share, parities);
    }
    if (threadIdx.x == 0) {
      shared_at<int>(kNextItem) = gridDim.x + atomicAdd(&params.queue->claimed, 1);
    }
    __syncthreads();
    if constexpr (kConvTaps > 0) advance_conv_state<kColumns>(params, share);
  }
}
