#include "reference/state_pool.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    reference_compare_states(const kiln::reference::PoolParams params) {
  const auto thread = kiln::reference::thread_index();
  if (thread < params.threads) kiln::reference::compare_states<kIsBf16>(params, thread);
}
