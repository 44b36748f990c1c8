#include "reference/top_k.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    reference_draw_scores(const kiln::reference::DrawScoresParams params) {
  const auto thread = kiln::reference::thread_index();
  if (thread < params.threads) kiln::reference::draw_scores(params, thread);
}
