// A cluster for each row, when rows are too few to keep memory busy. Needs sm_90 or later.
#include "top_k/top_k.cuh"

extern "C" __global__ void __cluster_dims__(kRowBlocks, 1, 1)
    __launch_bounds__(kThreads, kBlocksPerSm) top_k(const __grid_constant__ Params params) {
  select_row(params);
}
