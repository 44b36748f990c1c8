// The down projection on Hopper. Each warp combines and weighs its own tokens in their stage, and
// takes them back as wgmma's A registers. One warpgroup does so while the other multiplies.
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
    full.arrive_expecting((combines ? 2 : 1) * kTokenPanelBytes);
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

KILN_DEVICE void project(const Params& params, DownRings& rings) {
  const Task task(params);
  join_kernel_chain();
  TokenRows<kWarpPasses, 4> rows(params, task, warp_pass_row(0));
  uint4 norm_weight = task.load_norm_weight(params, 0);
  float sums[kOutputs / 2] = {};
#pragma unroll 1
  for (int step = 0; step < task.steps; ++step) {
    rings.tokens.wait_until_full();
    uint4 chunks[kWarpPasses];
#pragma unroll
    for (int pass = 0; pass < kWarpPasses; ++pass) {
      chunks[pass] = load_shared(rings.token_panel(0) + rows.offset(pass));
    }
    if (params.y.data != nullptr) {
#pragma unroll
      for (int pass = 0; pass < kWarpPasses; ++pass) {
        chunks[pass] = combine(chunks[pass], rows.inject[pass],
                               load_shared(rings.token_panel(1) + rows.offset(pass)));
      }
    }
#pragma unroll
    for (int pass = 0; pass < kWarpPasses; ++pass) {
      store_shared(rings.token_panel(0) + rows.offset(pass),
                   weigh(chunks[pass], norm_weight, params.norm_offset, rows.squares[pass]));
    }
    __syncwarp();
    u32 a[4 * kPanelSteps];
    load_warp_rows(a, rings.token_panel(0));
    rings.release_written_tokens();
    // After the fence, which would wait for both.
    rows.store_streams(params, task, step, chunks);
    norm_weight = task.load_norm_weight(params, step + 1);

    rings.weights.wait_until_full();
    start_product(sums, a, {rings.weight_stage()});
    wgmma_wait<0>();
    pin<kOutputs / 2>(sums);
    rings.weights.release();
  }
  store_sums<kOutputs>(sums, params, task, 0, kRank + kStreams);
  rows.store_squares(params, task);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hyper_connection_down_wgmma(const __grid_constant__ TmaParams params) {
  DownRings rings;
  take_roles([&] { load_weights(params, rings); }, [&] { load_tokens(params, rings); },
             [&] { project(params.plain, rings); });
}
