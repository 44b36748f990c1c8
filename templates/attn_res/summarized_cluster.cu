#include "attn_res/summarized.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    __cluster_dims__(kClusterBlocks, 1, 1)
        attn_res_summarized_cluster(const __grid_constant__ MergeParams params) {
  merge_summary(params);
}
