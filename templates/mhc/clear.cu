// Marks the slices' squares as missing, since a workspace may hold anything.
#include "common/threads.cuh"
#include "mhc/params.h"

using namespace kiln::mhc;

extern "C" __global__ void __launch_bounds__(kThreads)
    mhc_clear(const __grid_constant__ Params params) {
  const i64 index = i64{blockIdx.x} * kThreads + threadIdx.x;
  join_kernel_chain();
  if (index >= i64{ceil_div(params.tokens, kStepTokens)} * kSlices * kStepTokens / 4) return;
  reinterpret_cast<float4*>(params.out_squares)[index] = {-1, -1, -1, -1};
}
