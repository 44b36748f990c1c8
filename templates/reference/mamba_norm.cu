#include "reference/mamba.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    reference_mamba_norm(const kiln::reference::MambaNormParams params) {
  const auto thread = kiln::reference::thread_index();
  if (thread < params.threads) kiln::reference::normalize_mamba(params, thread);
}
