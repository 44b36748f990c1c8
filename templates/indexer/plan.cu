// One block cuts the batch into tiles and sums their costs, so that the scoring kernel's blocks can
// take equal shares.
#include "common/memory.cuh"
#include "indexer/tile.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    indexer_plan(const __grid_constant__ Params params) {
  // One sum carries a pass's cost above these bits, and its count of tiles in them.
  constexpr int kCountBits = 16;
  __shared__ i64 warp_sums[kThreads / 32];
  join_kernel_chain();
  // Otherwise this miss would follow that of the search for a token's request.
  if (threadIdx.x < params.batch.requests) prefetch_to_l1(params.kv_lens + threadIdx.x);

  Plan plan{};
#pragma unroll 1
  for (u32 first = 0; first < params.tokens; first += kThreads) {
    const u32 token = first + threadIdx.x;
    Tile tile = token < params.tokens ? plan_token(params, token, true) : Tile{};
    const i64 own = tile.keys > 0 ? i64{cost_of(tile)} << kCountBits | 1 : 0;
    const PrefixSum<i64> sum = block_prefix_sum(own, warp_sums);
    tile.cost_before = plan.cost + (sum.before >> kCountBits);
    if (tile.keys > 0) params.tiles[plan.tiles + sum.before % (1 << kCountBits)] = tile;
    plan.cost += sum.total >> kCountBits;
    plan.tiles += sum.total % (1 << kCountBits);
    __syncthreads();
  }
  if (threadIdx.x == 0) *params.plan = plan;
}
