#include "reference/mla.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    reference_mla_norm(const kiln::reference::MlaNormParams params) {
  const auto thread = kiln::reference::thread_index();
  if (thread < params.threads) kiln::reference::find_norm_factor<kIsBf16>(params, thread);
}
