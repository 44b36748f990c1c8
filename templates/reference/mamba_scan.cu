#include "reference/mamba.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    reference_mamba_scan(const kiln::reference::MambaParams params) {
  const auto thread = kiln::reference::thread_index();
  if (thread < params.threads)
    kiln::reference::scan_mamba<kIsBf16, kStateDim, kMamba1>(params, thread);
}
