// The up projection on Hopper. A step takes 64 columns in two products, each of two streams. The
// warpgroups take turns at the tensor cores, so that one's gates hide behind the other's product.
#include "hyper_connection/rings.cuh"
#include "hyper_connection/up.cuh"

constexpr int kOutputs = 2 * kPanelElements;
constexpr int kLanePairs = kPanelElements / 8;  // of one row of one stream
using Weights = PanelTile<kOutputs>;
using UpRings = Rings<Weights::kPanelBytes>;
using Task = UpTask<kPanelElements>;

// Before the wait: see activate.cu. The activations pass through the first stages.
KILN_DEVICE void load_weights(const TmaParams& params, UpRings& rings) {
  const Task task(params.plain);
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) rings.weights.advance();
#pragma unroll 1
  for (int product = 0; product < 2 * task.steps; ++product) {
    const int row = product % 2 * 2 * kHidden + task.column(product / 2);
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel, rings.weights.advance()) {
      rings.weights.wait_until_empty();
      rings.weights.full().arrive_expecting(Weights::kPanelBytes);
      rings.load_weights(params.up_weight, kOutputs / 2, panel * kPanelElements, row, kHidden);
    }
  }
}

KILN_DEVICE void load_tokens(const TmaParams& params, UpRings& rings) {
  const Task task(params.plain);
  prefetch_tensor_map(params.streams);
  prefetch_tensor_map(params.activations);
  wait_for_previous_kernel();
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel, rings.weights.advance()) {
    rings.weights.full().arrive_expecting(kTokenPanelBytes);
    tma_load(rings.weight_stage(), params.activations, rings.weights.full(), kEvictNormal,
             panel * kPanelElements, task.first_token, 0);
  }
#pragma unroll 1
  for (int product = 0; product < 2 * task.steps; ++product, rings.tokens.advance()) {
    rings.tokens.wait_until_empty();
    const Barrier full = rings.tokens.full();
    full.arrive_expecting(UpRings::kTokenStageBytes + kStageNormBytes);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = task.column(product / 2), stream = product % 2 * 2 + i;
      rings.load_norm_weights(i, params.plain.norm_weight + u32(stream * kHidden + column));
      tma_load(rings.token_panel(i), params.streams, full, kEvictNormal, column, stream,
               task.first_token);
    }
  }
}

KILN_DEVICE void receive(Activations& activations, UpRings& rings) {
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    rings.weights.wait_until_full();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i % 2, piece = i / 2;
      const u32 offset = swizzled(accumulator_row() + 8 * half, 4 * piece + lane_index() % 4);
      activations.set(2 * panel + piece, half, load_shared(rings.weight_stage() + offset));
    }
    __syncwarp();
    rings.weights.release();
  }
}

// Warpgroup w waits on named barrier 1 + w.
struct Turns {
  static constexpr bool kShared = kConsumerWarps > 4;
  int warpgroup = warp_index() / 4;

  KILN_DEVICE Turns() {
    if (warpgroup == 1) pass();
  }
  KILN_DEVICE void take() const {
    if constexpr (kShared) named_barrier_sync(1 + warpgroup, 256);
  }
  KILN_DEVICE void pass() const {
    if constexpr (kShared) named_barrier_arrive(2 - warpgroup, 256);
  }
  KILN_DEVICE void end() const {
    if (warpgroup == 0) take();
  }
};

template <int kN = kOutputs>
KILN_DEVICE void multiply(float* logits, u32* a, UpRings& rings, const Turns& turns) {
  auto oldest = rings.weights;
  turns.take();
  pin<kN / 2>(logits);
  pin<kRank / 4>(a);
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel, rings.weights.advance()) {
    rings.weights.wait_until_full();
    const Weights weights{rings.weight_stage()};
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kPanelSteps; ++k) {
      Wgmma<kN, true, false>::run(logits, a + 4 * (kPanelSteps * panel + k), weights.along_rows(k),
                                  panel + k > 0);
    }
    wgmma_commit();
    if (panel == kPanels - 1) turns.pass();
    if (panel > 0) {
      wgmma_wait<1>();
      oldest.release();
    }
  }
  wgmma_wait<0>();
  pin<kN / 2>(logits);
  oldest.release();
}

// Through the warp's rows of the stage that it has read, so that whole lines leave.
KILN_DEVICE void store_mixed(const float2 (&mixed)[2 * kLanePairs], UpRings& rings,
                             const Params& params, const Task& task, int column) {
  const u32 panel = rings.token_panel(0);
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step) {
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = pack(mixed[4 * step + i].x, mixed[4 * step + i].y);
    store_matrices(panel + matrix_offset(step), pairs);
  }
  __syncwarp();
  uint4 chunks[kWarpPasses];
#pragma unroll
  for (int pass = 0; pass < kWarpPasses; ++pass) {
    chunks[pass] = load_shared(panel + swizzled(warp_pass_row(pass), lane_index() % 8));
  }
  rings.release_written_tokens();
#pragma unroll
  for (int pass = 0; pass < kWarpPasses; ++pass) {
    const int token = task.first_token + warp_pass_row(pass);
    store_chunk_if(token < params.tokens,
                   params.out.at(token) + column + lane_index() % 8 * kChunkElements, chunks[pass]);
  }
}

KILN_DEVICE void mix(const Params& params, UpRings& rings) {
  const Task task(params);
  join_kernel_chain();
  Activations activations(params, task.token(0));
  receive(activations, rings);
  const Turns turns;
  float logits[kOutputs / 2] = {};
#pragma unroll 1
  for (int step = 0; step < task.steps; ++step) {
    float2 mixed[2 * kLanePairs] = {};  // as ldmatrix orders pairs
#pragma unroll
    for (int first_stream = 0; first_stream < kStreams; first_stream += 2) {
      multiply(logits, activations.a, rings, turns);
      rings.tokens.wait_until_full();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        u32 stream[2 * kLanePairs], norm_weights[kLanePairs];
        rings.read_norm_weights(norm_weights, i);
        load_warp_rows(stream, rings.token_panel(i));
#pragma unroll
        for (int j = 0; j < 2 * kLanePairs; ++j) {
          const float* logit = logits + 4 * kLanePairs * i + 2 * j;
          add_gated(mixed[j], {logit[0], logit[1]}, stream[j], norm_weights[j / 2],
                    activations.factors[j % 2][first_stream + i]);
        }
      }
      if (first_stream == 0) rings.release_read_tokens();
    }
    store_mixed(mixed, rings, params, task, task.column(step));
  }
  turns.end();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hyper_connection_up_wgmma(const __grid_constant__ TmaParams params) {
  UpRings rings;
  take_roles([&] { load_weights(params, rings); }, [&] { load_tokens(params, rings); },
             [&] { mix(params.plain, rings); });
}
