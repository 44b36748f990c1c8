// Mamba-2 over long requests, a chunk of tokens at a time. With S the entering state and G the
// running sum of step * a through the chunk:
//
//   scores[i, j] = dot(c[i], b[j]) * exp(G[i] - G[j]) * step[j], for j <= i
//   y[i]         = exp(G[i]) * S c[i] + the sum of scores[i, j] * x[j] + skip * x[i]
//   S            = exp(G[last]) * S + the sum of exp(G[last] - G[j]) * step[j] * x[j] b[j]^T
//
// No exponent is positive. A block takes kBlockDims channels of one head through one span, and S
// never leaves its registers. Three groups of warps work on different chunks in lockstep: in tick t
// the movers store chunk t - kStages and start to load chunk t, the score warps take chunk
// t - kStages + 2, and the state warps the one before that.
#include "mamba/chunk_mover.cuh"
#include "mamba/chunk_score.cuh"
#include "mamba/chunk_state.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    mamba_chunk_scan(const __grid_constant__ Params params) {
  constexpr bool kThreeWarpgroups = kWgmma && !kSummarize;
  join_kernel_chain();
  const int warp = warp_index();
  if (warp < kStateWarps) {
    if constexpr (kThreeWarpgroups) take_registers_up_to<216>();
    advance_chunks(params, warp);
  } else if (warp < kStateWarps + kScoreWarps) {
    if constexpr (kThreeWarpgroups) give_registers_down_to<152>();
    if constexpr (!kSummarize) score_chunks(warp - kStateWarps);
  } else {
    if constexpr (kThreeWarpgroups) give_registers_down_to<136>();
    move_chunks(params, warp == kStateWarps + kScoreWarps);
  }
}
