// Updates the streams and projects them, in one pass. A block keeps one slice of the columns, whose
// weights never move again, and goes through the tokens eight at a time. It leaves partial sums for
// the second kernel. Under kSinglePass it also mixes the new streams into `out`, and with
// kNormSteps it normalises that.
#include "mhc/held_rows.cuh"
#include "mhc/projection.cuh"

constexpr int kCoefficientChunks = kLogits / 4;  // comb's four rows, post, pre

using WarpPartials = float[kWarps][kStepTokens][kPartialFloats];

KILN_DEVICE WarpPartials& warp_partials(int turn) {
  return reinterpret_cast<WarpPartials*>(dynamic_shared + kLayout.warp_partials())[turn % 2];
}

KILN_DEVICE u32 stage_address(int turn) {
  return shared_address(dynamic_shared) + u32(turn) % kStages * kLayout.stage_bytes();
}

KILN_DEVICE void load_coefficients(const Params& params, int turn) {
  if (threadIdx.x >= kStepTokens * kCoefficientChunks) return;
  const int token = first_token(turn) + threadIdx.x / kCoefficientChunks;
  const int chunk = threadIdx.x % kCoefficientChunks;
  const Rows<float>& rows = chunk < 4 ? params.comb : chunk == 4 ? params.post : params.pre;
  copy_chunk_async(stage_address(turn) + kLayout.coefficients() + 16 * threadIdx.x,
                   rows.at(token, chunk < 4 ? chunk : 0),
                   token < params.tokens && rows.data != nullptr);
}

// The chunk of each row that a thread copies into shared memory.
struct CopiedChunk {
  int token;
  int column;
  bool exists;
  u32 address;

  KILN_DEVICE CopiedChunk(const Params& params, int turn) {
    constexpr int kTokenChunks = kThreads / kChunkElements;
    const int slot = threadIdx.x / kTokenChunks, chunk = threadIdx.x % kTokenChunks;
    token = first_token(turn) + slot;
    column = first_column() + chunk * kChunkElements;
    exists = token < params.tokens && column < kHidden;
    address = stage_address(turn) + slot * kLayout.token_bytes() + 16 * chunk;
  }
};

KILN_DEVICE void load_step(const Params& params, int turn) {
  if (first_token(turn) < params.tokens) {
    const auto [token, column, exists, address] = CopiedChunk(params, turn);
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      copy_chunk_async<kEvictEarly>(address + stream * kLayout.row_bytes(),
                                    params.streams.at(token, stream) + column, exists);
    }
    if (params.y.data != nullptr) {
      copy_chunk_async<kEvictEarly>(address + kStreams * kLayout.row_bytes(),
                                    params.y.at(token) + column, exists);
    }
    load_coefficients(params, turn);
  }
  commit_copies();
}

KILN_DEVICE void read_rows(uint4 (&rows)[kStreams + 1], u32 address) {
#pragma unroll
  for (int row = 0; row <= kStreams; ++row) {
    rows[row] = load_shared(address + row * kLayout.row_bytes());
  }
}

struct Coefficients {
  float of_stream[kStreams];

  KILN_DEVICE Coefficients(int turn, int chunk) {
    const uint4 bits = load_shared(stage_address(turn) + kLayout.coefficients() +
                                   16 * (lane_index() / 4 * kCoefficientChunks + chunk));
    memcpy(of_stream, &bits, sizeof bits);
  }
};

// `rows` holds the streams and y, and gets the new streams.
KILN_DEVICE void update_streams(uint4 (&rows)[kStreams + 1], int turn) {
  Chunk updated[kStreams] = {};
#pragma unroll
  for (int source = 0; source <= kStreams; ++source) {
    const Coefficients shares(turn, source);
    const Chunk row = unpack_chunk(rows[source]);
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      add_scaled(updated[stream], shares.of_stream[stream], row);
    }
  }
#pragma unroll
  for (int stream = 0; stream < kStreams; ++stream) rows[stream] = pack_chunk(updated[stream]);
}

KILN_DEVICE uint4 mix(const uint4 (&rows)[kStreams + 1], int turn) {
  const Coefficients pre(turn, kCoefficientChunks - 1);
  Chunk mixed{};
#pragma unroll
  for (int stream = 0; stream < kStreams; ++stream) {
    add_scaled(mixed, pre.of_stream[stream], unpack_chunk(rows[stream]));
  }
  return pack_chunk(mixed);
}

KILN_DEVICE void run_step(const Params& params, const Projection& projection, const HeldRows& out,
                          int turn) {
  const int token = first_token(turn) + lane_index() / 4;
  const int column = lane_column();
  const bool updates = params.y.data != nullptr;
  uint4 rows[kStreams + 1];
  read_rows(rows, stage_address(turn) + lane_index() / 4 * kLayout.token_bytes() +
                      2 * (column - first_column()));
  if (updates) update_streams(rows, turn);
#pragma unroll
  for (int stream = 0; stream < kStreams; ++stream) {
    store_row_chunk_if(updates && token < params.tokens && column < kHidden,
                       params.streams.at(token, stream) + column, rows[stream]);
  }
  StepSums sums;
  if constexpr (kSinglePass) {
    const uint4 mixed = mix(rows, turn);
    out.put(params, turn, mixed);
    add_dot(sums.out_squares, unpack_chunk(mixed), unpack_chunk(mixed));
  }
  if (params.weight_rows == 0) return;
#pragma unroll
  for (int stream = 0; stream < kStreams; ++stream) sums.add(projection, stream, rows[stream]);
  sums.store(warp_partials(turn)[threadIdx.x / 32]);
}

// By the last warps, since the first ones load the coefficients.
KILN_DEVICE void store_partials(const Params& params, int turn) {
  constexpr int kQuads = kPartialFloats / 4;
  const int index = kThreads - 1 - threadIdx.x;
  const int slot = index / kQuads, quad = index % kQuads;
  const i64 token = first_token(turn) + slot;
  if (slot >= kStepTokens || params.weight_rows == 0) return;
  float4 sum{};
#pragma unroll
  for (const auto& of_warp : warp_partials(turn)) {
    add_to(sum, reinterpret_cast<const float4*>(of_warp[slot])[quad]);
  }
  if (kNormSteps > 0 && quad == kQuads - 1 && params.out_squares != nullptr) {
    publish_squares(out_squares_of(params, step_of(turn), blockIdx.x % kSlices, slot), sum.y);
  }
  if (token >= params.tokens) return;
  reinterpret_cast<float4*>(
      params.partials)[(token * kSlices + blockIdx.x % kSlices) * kQuads + quad] = sum;
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    mhc_update(const __grid_constant__ Params params) {
  const bool follows_clear = kNormSteps > 0 && params.out_squares != nullptr;
  if (!follows_clear) join_kernel_chain();
#pragma unroll 1
  for (int turn = 0; turn < kStages - 1; ++turn) load_step(params, turn);
  const Projection projection(params, lane_column());
  if (follows_clear) join_kernel_chain();

  HeldRows out(params);
#pragma unroll 1
  for (int turn = 0;; ++turn) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    load_step(params, turn + kStages - 1);
    if (turn > 0) store_partials(params, turn - 1);
    const bool done = first_token(turn) >= params.tokens;
    out.release(params, turn, done);
    if (done) break;
    run_step(params, projection, out, turn);
  }
  out.report(params);
}
