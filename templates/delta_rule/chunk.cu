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
// global memory.
#include "delta_rule/chunk_item.cuh"
#include "delta_rule/chunk_prepare.cuh"
#include "delta_rule/chunk_state.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    delta_rule_chunk(const __grid_constant__ Params params) {
  if (threadIdx.x < kStages) {
    const Stage stage{static_cast<int>(threadIdx.x)};
    stage.prepared().init(1);
    stage.finished().init(kStateWarps);
  }
  join_kernel_chain();

  const auto claim = [&](int) { return gridDim.x + atomicAdd(&params.queue->claimed, 1); };
  const int warp = warp_index();
  if (warp < kStateWarps) {
    serve_items(params, blockIdx.x, true, claim, [&](const Share& share, u32& parities) {
      carry_state(warp, params, share, parities);
    });
  } else {
    serve_items(params, blockIdx.x, true, claim, [&](const Share& share, u32& parity) {
      prepare_chunks({warp - kStateWarps}, params, share, parity);
    });
  }
}
