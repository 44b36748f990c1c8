#include "dense_gemm/upright.cuh"

static_assert(kClusterBlocks == 1);

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    dense_gemm_upright(const __grid_constant__ WgmmaParams params) {
  run_gemm<UprightConsumer>(params);
}
