#include "attn_res/summary.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    __cluster_dims__(kClusterBlocks, 1, 1)
        attn_res_summary_cluster(const __grid_constant__ SummaryParams params) {
  summarize(params);
}
