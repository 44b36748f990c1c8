// The down projection on Hopper. Each warp combines its own tokens in their stage, and weighs them
// as wgmma's A registers. One warpgroup does so while the other multiplies.
#include "hyper_connection/down.cuh"
#include "hyper_connection/rings.cuh"

using DownRings = Rings<kWeightBytes>;

// Neither a wgmma nor a TMA box is as wide as all the outputs.
constexpr int kHalfRank = kRank / 2;

KILN_DEVICE void load_weights(const TmaParams& params, DownRings& rings) {
  const Task task(params.plain);
  const bool injects = params.plain.inject_weight.data != nullptr;
  prefetch_tensor_map(params.down_weight);
  if (injects) prefetch_tensor_map(params.inject_weight);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int step = 0; step < task.steps; ++step, rings.weights.advance()) {
    rings.weights.wait_until_empty();
    const Barrier full = rings.weights.full();
    full.arrive_expecting((injects ? kOutputs : kRank) * kPanelRowBytes);
    const int column = task.stream * kHidden + task.column(step);
    rings.load_weights(params.down_weight, kHalfRank, column, 0, kHalfRank);
    if (injects) {
      tma_load(rings.weight_stage() + kRank * kPanelRowBytes, params.inject_weight, full,
               kEvictNormal, column, 0, 0);
    }
  }
}

KILN_DEVICE void load_tokens(const TmaParams& params, DownRings& rings) {
  const Task task(params.plain);
  const bool combines = params.plain.y.data != nullptr;
  prefetch_tensor_map(params.streams);
  if (combines) prefetch_tensor_map(params.y);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int step = 0; step < task.steps; ++step, rings.tokens.advance()) {
    rings.tokens.wait_until_empty();
    const Barrier full = rings.tokens.full();
    full.arrive_expecting((combines ? 2 : 1) * kTokenPanelBytes + kPanelRowBytes);
    rings.load_norm_weights(
        0, params.plain.norm_weight + u32(task.stream * kHidden + task.column(step)));
    tma_load(rings.token_panel(0), params.streams, full, kEvictNormal, task.column(step),
             task.stream, task.first_token);
    if (combines) {
      tma_load(rings.token_panel(1), params.y, full, kEvictNormal, task.column(step),
               task.first_token, 0);
    }
  }
}

template <int kFirstOutputs = kHalfRank>
KILN_DEVICE void start_product(float* sums, u32* a, const PanelTile<kOutputs>& weights) {
  pin<kOutputs / 2>(sums);
  pin<4 * kPanelSteps>(a);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < kPanelSteps; ++k) {
    Wgmma<kFirstOutputs, true, false>::run(sums, a + 4 * k, weights.along_rows(k), true);
    Wgmma<kOutputs - kFirstOutputs, true, false>::run(sums + kFirstOutputs / 2, a + 4 * k,
                                                      weights.along_rows(k, kFirstOutputs), true);
  }
  wgmma_commit();
}

// Through the rings' memory, so that whole rows leave.
KILN_DEVICE void store_partials(const float* sums, const float (&squares)[2], const Params& params,
                                const Task& task) {
  using Row = float[kOutputs];
  static_assert(kTileTokens * sizeof(Row) <= DownRings::kBarriersStart);
  Row* staged = reinterpret_cast<Row*>(dynamic_shared);
  named_barrier_sync(1, 32 * kConsumerWarps);
#pragma unroll
  for (int i = 0; i < kOutputs / 2; i += 2) {
    const int output = i / 4 * 8 + 2 * (lane_index() % 4);
    if (i / 4 * 8 == kRank && output >= kRank + kStreams) continue;
    *reinterpret_cast<float2*>(&staged[accumulator_row() + i % 4 * 4][output]) = {sums[i],
                                                                                  sums[i + 1]};
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = sum_lanes<1, 4>(squares[half]);
    if (lane_index() % 4 == 0) staged[accumulator_row() + 8 * half][kRank + kStreams] = sum;
  }
  fence_async_proxy();
  __syncwarp();
  const int row = first_warp_row() + lane_index();
  if (lane_index() < 16 && task.first_token + row < params.tokens) {
    store_bytes(task.partials(params, task.first_token + row), shared_address(staged[row]),
                sizeof(Row));
  }
}

using WarpRows = TokenRows<kWarpPasses, 4>;

KILN_DEVICE void make_operands(u32 (&a)[4 * kPanelSteps], float (&squares)[2], DownRings& rings,
                               const WarpRows& rows, const Params& params, const Task& task,
                               int step) {
  const u32 panel = rings.token_panel(0);
  u32 norm_weights[2 * kPanelSteps];
  rings.tokens.wait_until_full();
  if (params.y.data != nullptr) {
    uint4 chunks[kWarpPasses];
#pragma unroll
    for (int pass = 0; pass < kWarpPasses; ++pass)
      chunks[pass] = load_shared(panel + rows.offset(pass));
#pragma unroll
    for (int pass = 0; pass < kWarpPasses; ++pass) {
      chunks[pass] = combine(chunks[pass], rows.inject[pass],
                             load_shared(rings.token_panel(1) + rows.offset(pass)));
    }
#pragma unroll
    for (int pass = 0; pass < kWarpPasses; ++pass)
      store_shared(panel + rows.offset(pass), chunks[pass]);
    __syncwarp();
    load_warp_rows(a, panel);
    rings.read_norm_weights(norm_weights, 0);
    rings.release_written_tokens();
    // After the fence, which would wait for them.
    rows.store_streams(params, task, step, chunks);
  } else {
    load_warp_rows(a, panel);
    rings.read_norm_weights(norm_weights, 0);
    rings.release_read_tokens();
  }
#pragma unroll
  for (int i = 0; i < 4 * kPanelSteps; ++i) a[i] = weigh(a[i], norm_weights[i / 2], squares[i % 2]);
}

KILN_DEVICE void project(const Params& params, DownRings& rings) {
  const Task task(params);
  join_kernel_chain();
  const WarpRows rows(params, task, warp_pass_row(0));
  float sums[kOutputs / 2] = {};
  float squares[2] = {};
#pragma unroll 1
  for (int step = 0; step < task.steps; ++step) {
    u32 a[4 * kPanelSteps];
    make_operands(a, squares, rings, rows, params, task, step);
    rings.weights.wait_until_full();
    start_product(sums, a, {rings.weight_stage()});
    wgmma_wait<0>();
    pin<kOutputs / 2>(sums);
    rings.weights.release();
  }
  store_partials(sums, squares, params, task);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hyper_connection_down_wgmma(const __grid_constant__ TmaParams params) {
  DownRings rings;
  take_roles([&] { load_weights(params, rings); }, [&] { load_tokens(params, rings); },
             [&] { project(params.plain, rings); });
}
