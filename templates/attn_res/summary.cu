#include "attn_res/summary.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    attn_res_summary(const __grid_constant__ SummaryParams params) {
  summarize(params);
}
