#include "reference/mla_uncast.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    reference_mla_uncast(const kiln::reference::UncastParams params) {
  const auto thread = kiln::reference::thread_index();
  if (thread < params.threads) kiln::reference::uncast<kIsBf16>(params, thread);
}
