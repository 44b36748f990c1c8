// The sums that one SM would be slow to make. The first blocks count the experts of each tile but
// the last. With kSumApart, the others add up the ranks' counts.
#include "placement/pairs.cuh"

KILN_DEVICE void count_tile(const Params& params) {
  __shared__ int counts[kCountColumns];
  for_each_index<kCountColumns>([&](int expert, int) { counts[expert] = 0; });
  __syncthreads();
  join_kernel_chain();

  int experts[kThreadPairs];
  load_experts(params, experts);
#pragma unroll
  for (const int expert : experts) atomicAdd(&counts[expert], 1);
  __syncthreads();
  for_each_index<kCountColumns>([&](int expert, int) {
    params.tile_counts[blockIdx.x * kCountColumns + expert] = counts[expert];
  });
}

KILN_DEVICE void sum_ranks(const Params& params, int first_expert) {
  static_assert(kSummedExperts == 32);
  __shared__ ExpertSums sums[kSummedExperts];
  if (threadIdx.x < kSummedExperts) sums[threadIdx.x] = {};
  __syncthreads();
  join_kernel_chain();

  const int expert = first_expert + lane_index();
  if (expert < kExperts) {
    const ExpertSums part = sum_counts<kWarps>(params, expert, threadIdx.x / 32);
    atomicAdd(&sums[lane_index()].all, part.all);
    atomicAdd(&sums[lane_index()].earlier, part.earlier);
  }
  __syncthreads();
  if (threadIdx.x < kSummedExperts && expert < kExperts) params.sums[expert] = sums[threadIdx.x];
}

extern "C" __global__ void __launch_bounds__(kThreads)
    placement_count(const __grid_constant__ Params params) {
  const int summing_block = blockIdx.x - (params.tiles - 1);
  if (summing_block < 0) {
    count_tile(params);
  } else {
    sum_ranks(params, summing_block * kSummedExperts);
  }
}
