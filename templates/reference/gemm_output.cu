#include "reference/gemm.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    reference_gemm_output(const __grid_constant__ kiln::reference::GemmOutputParams params) {
  const auto thread = kiln::reference::thread_index();
  if (thread < params.threads) kiln::reference::gemm_output<kIsBf16>(params, thread);
}
