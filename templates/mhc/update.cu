// Updates the streams and projects them, in one pass. A block keeps one slice of the columns, whose
// weights never move again, and goes through the tokens eight at a time. It leaves partial sums for
// the second kernel. Under kSinglePass it also mixes the new streams into `out`.
#include "mhc/projection.cuh"

constexpr SliceLayout kLayout{kThreads, kStages};
constexpr int kSlices = ceil_div(kHidden, kThreads);
constexpr int kWarps = kThreads / 32;
constexpr int kCoefficientChunks = kLogits / 4;  // comb's four rows, post, pre
static_assert(kLayout.bytes() == kSharedBytes && kThreads >= 64);

using WarpPartials = float[kWarps][kStepTokens][kPartialFloats];

KILN_DEVICE WarpPartials& warp_partials(int turn) {
  return reinterpret_cast<WarpPartials*>(dynamic_shared +
                                         kStages * kLayout.stage_bytes())[turn % 2];
}

KILN_DEVICE int first_column() { return blockIdx.x % kSlices * kThreads; }

// Blocks of one slice take steps in turn, so that the whole grid moves from front to back.
KILN_DEVICE int first_token(int turn) {
  return (blockIdx.x / kSlices + turn * (gridDim.x / kSlices)) * kStepTokens;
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

// `rows` holds the new streams, and their mix.
KILN_DEVICE void store_rows(const Params& params, const uint4 (&rows)[kStreams + 1], int token,
                            int column, bool exists) {
#pragma unroll
  for (int stream = 0; stream < kStreams; ++stream) {
    const bool wanted = exists && params.y.data != nullptr;
    Element* target = params.streams.at(token, stream) + column;
    if constexpr (kEvictStores) {
      store_passing_chunk_if(wanted, target, rows[stream]);
    } else {
      store_chunk_if(wanted, target, rows[stream]);
    }
  }
  if constexpr (kSinglePass) {
    store_chunk_if(exists && params.out.data != nullptr, params.out.at(token) + column,
                   rows[kStreams]);
  }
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

KILN_DEVICE void run_step(const Params& params, const Projection& projection, int turn,
                          int column) {
  const int token = first_token(turn) + lane_index() / 4;
  const bool exists = token < params.tokens && column < kHidden;
  const u32 address = stage_address(turn) + lane_index() / 4 * kLayout.token_bytes() +
                      2 * (column - first_column());
  uint4 rows[kStreams + 1];
  read_rows(rows, address);
  if (params.y.data != nullptr) update_streams(rows, turn);
  if constexpr (kSinglePass) {
    const Coefficients pre(turn, kCoefficientChunks - 1);
    Chunk mixed{};
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      add_scaled(mixed, pre.of_stream[stream], unpack_chunk(rows[stream]));
    }
    rows[kStreams] = pack_chunk(mixed);
  }
  store_rows(params, rows, token, column, exists);
  if (params.weight_rows == 0) return;
  StepSums sums;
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
  if (slot >= kStepTokens || token >= params.tokens || params.weight_rows == 0) return;
  float4 sum{};
#pragma unroll
  for (const auto& of_warp : warp_partials(turn)) {
    add_to(sum, reinterpret_cast<const float4*>(of_warp[slot])[quad]);
  }
  reinterpret_cast<float4*>(
      params.partials)[(token * kSlices + blockIdx.x % kSlices) * kQuads + quad] = sum;
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    mhc_update(const __grid_constant__ Params params) {
  join_kernel_chain();
#pragma unroll 1
  for (int turn = 0; turn < kStages - 1; ++turn) load_step(params, turn);
  const int column = first_column() + threadIdx.x / 32 * 32 + lane_index() % 4 * kChunkElements;
  const Projection projection(params, column);

#pragma unroll 1
  for (int turn = 0;; ++turn) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    load_step(params, turn + kStages - 1);
    if (turn > 0) store_partials(params, turn - 1);
    if (first_token(turn) >= params.tokens) break;
    run_step(params, projection, turn, column);
  }
}
