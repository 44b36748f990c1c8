#include "reference/gemm.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    reference_gemm_input(const __grid_constant__ kiln::reference::GemmInputParams params) {
  const auto thread = kiln::reference::thread_index();
  if (thread < params.threads) kiln::reference::gemm_input<kIsBf16>(params, thread);
}
