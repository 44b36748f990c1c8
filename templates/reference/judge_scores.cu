#include "reference/indexer.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    reference_judge_scores(const kiln::reference::JudgeScoresParams params) {
  const auto thread = kiln::reference::thread_index();
  if (thread < params.threads) kiln::reference::judge_scores<kIsBf16>(params, thread);
}
