#include "reference/top_k.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    reference_list_top_k(const kiln::reference::TopKParams params) {
  const auto thread = kiln::reference::thread_index();
  if (thread < params.threads) kiln::reference::list_top_k(params, thread);
}
