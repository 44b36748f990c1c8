#include "dense_gemm/wgmma.cuh"

static_assert(kClusterBlocks == 1);

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    dense_gemm_wgmma(const __grid_constant__ WgmmaParams params) {
  run_gemm<Consumer>(params);
}
