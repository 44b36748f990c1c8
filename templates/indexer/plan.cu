// One block cuts the batch into tiles and sums their costs, so that the scoring kernel's blocks can
// take equal shares. It also writes each token's count of columns, and its open block.
#include "common/memory.cuh"
#include "indexer/tile.cuh"

// Returns the tile that starts at the token, which has no keys if there is none.
KILN_DEVICE Tile plan_token(const Params& params, int token) {
  const int request = request_of_token(params.batch, token);
  if (request == kNoRequest) {
    params.lens[token] = 0;
    return {};
  }
  const int q_begin = max(params.batch.q_starts[request], 0);
  const int q_end = min(params.batch.q_starts[request + 1], params.tokens);
  const int position = max(params.kv_lens[request], 0) - (q_end - token);

  int columns = ceil_div<u32>(visible_keys(position, params.max_keys), kColumnKeys);
  if (kOpenBlock && position >= 0 && position / kKeyTokens <= columns && columns < params.columns) {
    at<float>(params.scores, token, 0)[columns++] = -minus_infinity();
  }
  params.lens[token] = columns;

  if (u32(token - q_begin) % kTileTokens != 0) return {};
  const int tokens = min(q_end - token, kTileTokens);
  return {.request = request,
          .first_token = token,
          .tokens = tokens,
          .first_position = position,
          .keys = visible_keys(position + tokens - 1, params.max_keys)};
}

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
    Tile tile = token < params.tokens ? plan_token(params, token) : Tile{};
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
