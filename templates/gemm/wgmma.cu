#include "gemm/wgmma.cuh"

static_assert(!kMulticast);

// A striped GEMM leaves a warpgroup's registers to the kernel behind.
extern "C" __global__ void __launch_bounds__(kThreads + kStriped * 128, kBlocksPerSm)
    gemm_wgmma(const __grid_constant__ WgmmaParams params) {
  run_gemm(params);
}
