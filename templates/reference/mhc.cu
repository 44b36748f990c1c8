#include "reference/mhc.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    reference_mhc(const __grid_constant__ kiln::reference::MhcParams params) {
  const auto thread = kiln::reference::thread_index();
  if (thread < params.threads) kiln::reference::mhc_stage<kIsBf16>(params, thread);
}
