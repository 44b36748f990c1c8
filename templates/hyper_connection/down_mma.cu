// Combine, and the down and inject projections, in one pass over the streams. A block takes a tile
// of tokens and one stream, or with few tokens a part of one. The RMS is not known until the stream
// ends, so the block multiplies by the norm's weight alone, and leaves the squares with its sums.
#include "hyper_connection/combine.cuh"
#include "hyper_connection/product.cuh"

constexpr int kOutputs = kRank + kExtraOutputs;
constexpr int kPasses = kTileTokens / kCopyRows;
constexpr int kWeightBytes = kOutputs * kPanelRowBytes;
constexpr int kTokenBytes = kTileTokens * kPanelRowBytes;
static_assert(kSharedBytes == kStages * kWeightBytes + 2 * kTokenBytes);

// mma.sync needs registers for its operands, so there two warps share the outputs of 16 tokens. The
// first works out kExtraOutputs more than it stores.
constexpr int kWarpOutputs = kWgmma ? kOutputs : kRank / 2 + kExtraOutputs;
static_assert(kThreads == kTileTokens * (kWgmma ? 2 : 4));

KILN_DEVICE int first_output() { return kWgmma ? 0 : threadIdx.x / (kThreads / 2) * (kRank / 2); }

KILN_DEVICE u32 weight_panel(u32 step) {
  return shared_address(dynamic_shared) + step % kStages * kWeightBytes;
}

KILN_DEVICE u32 token_panel(u32 step) {
  return shared_address(dynamic_shared) + kStages * kWeightBytes + step % 2 * kTokenBytes;
}

struct Task {
  int stream;
  int split;
  int first_token;
  int steps;
  int first_column;  // of this thread

  KILN_DEVICE explicit Task(const Params& params)
      : stream(blockIdx.x % kStreams),
        split(blockIdx.x / kStreams % params.splits),
        first_token(blockIdx.x / kStreams / params.splits * kTileTokens),
        steps(min(params.split_steps, kHidden / kStepColumns - split * params.split_steps)),
        first_column(split * params.split_steps * kStepColumns + copy_chunk() * kChunkElements) {}

  KILN_DEVICE int column(int step) const { return first_column + step * kStepColumns; }

  KILN_DEVICE float* partials(const Params& params, i64 token) const {
    return params.partials + ((token * kStreams + stream) * params.splits + split) * kOutputs;
  }
};

KILN_DEVICE void copy_weights(const Params& params, const Task& task, int step) {
  if (step < task.steps) {
    const int column = task.stream * kHidden + task.column(step);
    const u32 address = weight_panel(step) + swizzled(copy_row(0), copy_chunk());
    const Element* source = params.down_weight.at(copy_row(0)) + column;
#pragma unroll
    for (int row = 0; row < kRank; row += kCopyRows) {
      copy_chunk_async(address + row * kPanelRowBytes, source, true);
      source += kCopyRows * params.down_weight.token_stride;
    }
    if (copy_row(0) < kExtraOutputs) {
      copy_chunk_async(address + kRank * kPanelRowBytes,
                       params.inject_weight.at(copy_row(0)) + column,
                       copy_row(0) < kStreams && params.inject_weight.data != nullptr);
    }
  }
  commit_copies();
}

// A thread's chunks of the tile, on their way from global to shared memory.
struct Tokens {
  uint4 streams[kPasses];
  uint4 y[kPasses];
  uint4 norm_weight;
  float inject[kPasses];
  float squares[kPasses] = {};

  KILN_DEVICE Tokens(const Params& params, const Task& task) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = task.first_token + copy_row(pass);
      const bool combines = token < params.tokens && params.y.data != nullptr;
      inject[pass] = combines ? params.inject.at(token)[task.stream] : 0;
    }
  }

  KILN_DEVICE void load(const Params& params, const Task& task, int step) {
    const int column = task.column(step);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = task.first_token + copy_row(pass);
      const bool exists = token < params.tokens && step < task.steps;
      streams[pass] = load_chunk_if(exists, params.streams.at(token, task.stream) + column);
      y[pass] = load_chunk_if(exists && params.y.data != nullptr, params.y.at(token) + column);
    }
    norm_weight =
        load_chunk_if(step < task.steps, params.norm_weight + task.stream * kHidden + column);
  }

  KILN_DEVICE void store(const Params& params, const Task& task, int step) {
    if (step >= task.steps) return;
    const Chunk weight = unpack_chunk(norm_weight);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = task.first_token + copy_row(pass);
      const uint4 updated = combine(streams[pass], inject[pass], y[pass]);
      store_chunk_if(token < params.tokens && params.y.data != nullptr,
                     params.streams.at(token, task.stream) + task.column(step), updated);
      Chunk values = unpack_chunk(updated);
      add_dot(squares[pass], values, values);
#pragma unroll
      for (int i = 0; i < kChunkElements; ++i) {
        values.values[i] *= weight.values[i] + params.norm_offset;
      }
      store_shared(token_panel(step) + swizzled(copy_row(pass), copy_chunk()), pack_chunk(values));
    }
  }

  KILN_DEVICE void store_squares(const Params& params, const Task& task) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int distance = 1; distance < 8; distance *= 2) {
        squares[pass] += __shfl_xor_sync(kAllLanes, squares[pass], distance);
      }
      const int token = task.first_token + copy_row(pass);
      if (token < params.tokens && copy_chunk() == 0) {
        task.partials(params, token)[kRank + kStreams] = squares[pass];
      }
    }
  }
};

// Registers hold one step of the tokens, which is too little to cover DRAM's latency. Each thread
// asks for a line of one token's stream or y, kPrefetchSteps steps at a time for the sake of DRAM's
// pages.
KILN_DEVICE void prefetch_tokens(const Params& params, const Task& task, int first_step) {
  if constexpr (kPrefetchSteps > 0) {
    const int token = task.first_token + threadIdx.x / 2;
    const bool of_y = threadIdx.x % 2 == 1;
    const bool wanted = !of_y || (params.y.data != nullptr && token % kStreams == task.stream);
    if (first_step % kPrefetchSteps != 0 ||
        token >= min(params.tokens, task.first_token + kTileTokens) || !wanted)
      return;
    const Element* row = of_y ? params.y.at(token) : params.streams.at(token, task.stream);
#pragma unroll
    for (int step = first_step; step < first_step + kPrefetchSteps; ++step) {
      if (step < task.steps) prefetch_to_l2(row + task.column(step));
    }
  }
}

KILN_DEVICE void prefetch_up_weight(const Params& params) {
  constexpr int kRowLines = kRank / kPanelElements;
#pragma unroll 1
  for (u32 line = blockIdx.x * kThreads + threadIdx.x; line < kStreams * kHidden * kRowLines;
       line += gridDim.x * kThreads) {
    prefetch_to_l2(params.up_weight.at(line / kRowLines) + line % kRowLines * kPanelElements);
  }
}

// No wgmma is as wide as all the outputs.
template <int kFirstOutputs = kRank / 2>
KILN_DEVICE void start_product(float* sums, int step) {
  if constexpr (kWgmma) {
    const PanelTile<kTileTokens> tokens{token_panel(step) + warp_index() / 4 * 64 * kPanelRowBytes};
    const PanelTile<kOutputs> weights{weight_panel(step)};
    pin<kOutputs / 2>(sums);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kPanelSteps; ++k) {
      Wgmma<kFirstOutputs, false, false>::run(sums, tokens.along_rows(k), weights.along_rows(k),
                                              true);
      Wgmma<kOutputs - kFirstOutputs, false, false>::run(
          sums + kFirstOutputs / 2, tokens.along_rows(k), weights.along_rows(k, kFirstOutputs),
          true);
    }
    wgmma_commit();
  } else {
    u32 a[4 * kPanelSteps];
    const int row = first_warp_row() + lane_index() % 16;
#pragma unroll
    for (int k = 0; k < kPanelSteps; ++k) {
      load_matrices(a + 4 * k, token_panel(step) + swizzled(row, 2 * k + lane_index() / 16));
    }
    multiply_panel_by_mma<kWarpOutputs>(sums, a,
                                        weight_panel(step) + first_output() * kPanelRowBytes);
  }
}

KILN_DEVICE void store_sums(const float* sums, const Params& params, const Task& task) {
  const int end = kWgmma || first_output() > 0 ? kRank + kStreams : kRank / 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = task.first_token + accumulator_row() + 8 * half;
    if (token >= params.tokens) continue;
    float* partials = task.partials(params, token);
#pragma unroll
    for (int tile = 0; tile < kWarpOutputs / 8; ++tile) {
      const int output = first_output() + 8 * tile + 2 * (lane_index() % 4);
      if (output >= end) continue;
      *reinterpret_cast<float2*>(partials + output) = {sums[4 * tile + 2 * half],
                                                       sums[4 * tile + 2 * half + 1]};
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hyper_connection_down(const __grid_constant__ Params params) {
  const Task task(params);
  wait_for_previous_kernel();
  if constexpr (kHandOver == 0) let_next_kernel_start();
  Tokens tokens(params, task);
  tokens.load(params, task, 0);
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) copy_weights(params, task, step);
#pragma unroll
  for (int step = 0; step < 3; ++step) prefetch_tokens(params, task, step);
  tokens.store(params, task, 0);
  finish_operands();
  // The up projection's weights would hold these up. From here on they load in this kernel's
  // shadow.
  if constexpr (kHandOver > 0) let_next_kernel_start();
  if constexpr (kHandOver > 1) prefetch_up_weight(params);
  tokens.load(params, task, 1);

  float sums[kWarpOutputs / 2] = {};
#pragma unroll 1
  for (int step = 0; step < task.steps; ++step) {
    __syncthreads();
    start_product(sums, step);
    copy_weights(params, task, step + kStages - 1);
    prefetch_tokens(params, task, step + 3);
    tokens.store(params, task, step + 1);
    finish_operands();
    tokens.load(params, task, step + 2);
    finish_product<kWarpOutputs>(sums);
  }
  store_sums(sums, params, task);
  tokens.store_squares(params, task);
}
