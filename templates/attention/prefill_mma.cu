// Attention for long queries on sm_80 and later, with cp.async and mma.sync. The grid is
// persistent.
//
// Each warp attends 16 rows of the tile. K and V have one buffer each: V loads during Q K', and the
// next K during P V.
#include "attention/prefill_mma_load.cuh"
#include "attention/prefill_softmax.cuh"
#include "attention/prefill_store.cuh"
#include "attention/prefill_tickets.cuh"
#include "common/mma.cuh"

constexpr int kKOffset = QLoader::kBytes;
constexpr int kVOffset = kKOffset + KLoader::kBytes;
constexpr int kKScalesOffset = kVOffset + VLoader::kBytes;
constexpr int kTicketOffset = kKScalesOffset + kKeyTile * sizeof(float);
static_assert(kThreads == 2 * kTileRows && kTicketOffset + sizeof(u32) <= kSharedBytes);

constexpr int kDimSteps = KLoader::Rows::kChunks / 2;
constexpr int kOutputs = 4 * VLoader::Rows::kChunks;

KILN_DEVICE void read_queries(u32* fragment, u32 tile, int warp, int step) {
  const int lane = lane_index();
  load_matrices(fragment,
                tile + QLoader::Rows::offset(warp * 16 + lane % 16, 2 * step + lane / 16));
}

KILN_DEVICE void multiply_scores(float* scores, const u32* q, u32 k_tile, int step) {
  const int lane = lane_index();
#pragma unroll
  for (int first = 0; first < kKeyTile; first += 16) {
    u32 k[4];
    load_matrices(k, k_tile + KLoader::Rows::offset(first + lane % 8 + lane / 16 * 8,
                                                    2 * step + lane / 8 % 2));
    mma(scores + first / 2, q, k);
    mma(scores + first / 2 + 4, q, k + 2);
  }
}

KILN_DEVICE void multiply_outputs(float* out, const float* probabilities, u32 v_tile) {
  const int lane = lane_index();
#pragma unroll
  for (int first = 0; first < kKeyTile; first += 16) {
    const float* p = probabilities + first / 2;
    const u32 a[4] = {pack(p[0], p[1]), pack(p[2], p[3]), pack(p[4], p[5]), pack(p[6], p[7])};
#pragma unroll
    for (int chunk = 0; chunk < VLoader::Rows::kChunks; chunk += 2) {
      u32 v[4];
      load_matrices_transposed(
          v, v_tile + VLoader::Rows::offset(first + lane % 16, chunk + lane / 16));
      mma(out + 4 * chunk, a, v);
      mma(out + 4 * chunk + 4, a, v + 2);
    }
  }
}

KILN_DEVICE void attend_tile(const PrefillParams& params, const Tile& tile, int warp) {
  const Batch& batch = params.batch;
  const Inputs& inputs = params.inputs;
  const u32 shared = shared_address(dynamic_shared);
  float* k_scales = reinterpret_cast<float*>(dynamic_shared + kKScalesOffset);
  QLoader q_loader{shared};
  KLoader k_loader{shared + kKOffset};
  VLoader v_loader{shared + kVOffset};

  StepWalk walk(tile);
  KeyStep next_keys = walk.next(params.scoring, tile, 0);
  KeyRow key(batch, tile, next_keys.first_key);
  q_loader.start(query_row(params, tile));
  k_loader.start(key.in(inputs.k, inputs.k_token_scales, batch, tile, 0));
  q_loader.finish();

  // A warp without rows only helps to load.
  const bool has_rows = tile.has_row(warp * 16);
  u32 q[kQInRegisters ? kDimSteps : 1][4];
  if constexpr (kQInRegisters) {
    __syncthreads();
#pragma unroll
    for (int step = 0; step < kDimSteps; ++step) read_queries(q[step], shared, warp, step);
  }
  TileSoftmax softmax;
  softmax.begin(params.scoring, tile, warp);
  float out[kOutputs] = {};

#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step) {
    k_loader.finish();
    if constexpr (kTokenScales) k_scales[KLoader::row()] = k_loader.scale;
    __syncthreads();
    v_loader.start(key.in(inputs.v, inputs.v_token_scales, batch, tile, tile.first_dim));
    const KeyStep keys = next_keys;
    next_keys = walk.next(params.scoring, tile, step + 1);
    key = KeyRow(batch, tile, next_keys.first_key);

    float scores[kScores] = {};
    if (has_rows) {
#pragma unroll
      for (int dim = 0; dim < kDimSteps; ++dim) {
        if constexpr (!kQInRegisters) read_queries(q[0], shared, warp, dim);
        multiply_scores(scores, q[kQInRegisters ? dim : 0], k_loader.tile, dim);
      }
#pragma unroll
      for (int i = 0; i < kScores && kTokenScales; ++i) {
        scores[i] = __fmul_rn(scores[i], k_scales[i / 4 * 8 + lane_index() % 4 * 2 + i % 2]);
      }
    }

    v_loader.finish();
    __syncthreads();
    if (step + 1 < tile.steps)
      k_loader.start(key.in(inputs.k, inputs.k_token_scales, batch, tile, 0));
    if (has_rows) {
      softmax.prepare(params.scoring, tile, warp, keys, scores);
      softmax.follow_maxima(scores);
      StepWeights weights;
      softmax.weigh(scores, weights);
      softmax.add_to_denominators(weights);
      softmax.rescale_outputs<kOutputs>(out);
      multiply_outputs(out, weights.values, v_loader.tile);
    }
  }
  if (has_rows) {
    store_tile(params, tile, warp, stash_in_workspace(params, warp), softmax.rows, out);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    attention_prefill_mma(const __grid_constant__ PrefillParams params) {
  u32& claimed = *reinterpret_cast<u32*>(dynamic_shared + kTicketOffset);
  join_kernel_chain();
  const int warp = warp_index();
  TicketReader reader;
  for (u32 ticket = blockIdx.x;; ticket = claimed) {
    Tile tile = reader.read(params, ticket);
    if (tile.steps == 0) return;
    do {
      attend_tile(params, tile, warp);
    } while (advance_piece(params.scoring, tile));
    if (threadIdx.x == 0) claimed = gridDim.x + atomicAdd(&params.plan->tickets_claimed, 1);
    __syncthreads();
  }
}
