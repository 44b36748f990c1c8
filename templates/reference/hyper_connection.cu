#include "reference/hyper_connection.cuh"

extern "C" __global__ void __launch_bounds__(kThreads) reference_hyper_connection(
    const __grid_constant__ kiln::reference::HyperConnectionParams params) {
  const auto thread = kiln::reference::thread_index();
  if (thread < params.threads) kiln::reference::hyper_connection_stage<kIsBf16>(params, thread);
}
