#include "reference/short_conv.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    reference_short_conv(const kiln::reference::ShortConvParams params) {
  const auto thread = kiln::reference::thread_index();
  if (thread < params.threads) kiln::reference::convolve<kIsBf16>(params, thread);
}
