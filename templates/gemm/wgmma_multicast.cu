#include "gemm/wgmma.cuh"

static_assert(kMulticast);

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    __cluster_dims__(kSharingBlocks, 1, 1)
        gemm_wgmma_multicast(const __grid_constant__ WgmmaParams params) {
  run_gemm(params);
}
