#include "attn_res/summarized.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    attn_res_summarized(const __grid_constant__ MergeParams params) {
  merge_summary(params);
}
