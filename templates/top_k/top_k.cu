// A block for each row.
#include "top_k/top_k.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    top_k(const __grid_constant__ Params params) {
  static_assert(kRowBlocks == 1);
  select_row(params);
}
