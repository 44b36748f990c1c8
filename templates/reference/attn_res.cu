#include "reference/attn_res.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    reference_attn_res(const __grid_constant__ kiln::reference::AttnResParams params) {
  const auto thread = kiln::reference::thread_index();
  if (thread < params.threads) kiln::reference::attn_res_stage<kIsBf16>(params, thread);
}
