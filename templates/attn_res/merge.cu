#include "attn_res/merge.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    attn_res_merge(const __grid_constant__ MergeParams params) {
  merge(params);
}
