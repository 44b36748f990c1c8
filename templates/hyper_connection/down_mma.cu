// The down projection for any GPU. Weights come by cp.async, and tokens through registers.
#include "hyper_connection/down.cuh"
#include "hyper_connection/panel_mma.cuh"

constexpr int kStages = 2;
constexpr int kPasses = kTileTokens / kCopyRows;
static_assert(kSharedBytes == kStages * (kWeightBytes + kTokenPanelBytes));

// Two warps share the outputs of 16 tokens. The first works out kExtraOutputs more than it stores.
constexpr int kWarpOutputs = kRank / 2 + kExtraOutputs;
static_assert(kThreads == 4 * kTileTokens);

KILN_DEVICE u32 weight_panel(u32 step) {
  return shared_address(dynamic_shared) + step % kStages * (kWeightBytes + kTokenPanelBytes);
}

KILN_DEVICE u32 token_panel(u32 step) { return weight_panel(step) + kWeightBytes; }

KILN_DEVICE void copy_weights(const Params& params, const Task& task, int step) {
  const int column = task.stream * kHidden + task.chunk_column(step);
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
  commit_copies();
}

// A thread's chunks of the tile, on their way from global to shared memory.
struct Tokens : TokenRows<kPasses, kCopyRows> {
  uint4 streams[kPasses];
  uint4 y[kPasses];
  uint4 norm_weight;

  KILN_DEVICE Tokens(const Params& params, const Task& task)
      : TokenRows(params, task, copy_row(0)) {}

  KILN_DEVICE void load(const Params& params, const Task& task, int step) {
    const int column = task.chunk_column(step);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int own = token(task, pass);
      const bool exists = own < params.tokens && step < task.steps;
      streams[pass] = load_chunk_if(exists, params.streams.at(own, task.stream) + column);
      y[pass] = load_chunk_if(exists && params.y.data != nullptr, params.y.at(own) + column);
    }
    norm_weight = task.load_norm_weight(params, step);
  }

  KILN_DEVICE void store(const Params& params, const Task& task, int step) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      streams[pass] = combine(streams[pass], inject[pass], y[pass]);
      store_shared(token_panel(step) + offset(pass),
                   weigh(streams[pass], norm_weight, squares[pass]));
    }
    store_streams(params, task, step, streams);
  }
};

// Registers hold one step of the tokens, which is too little to cover DRAM's latency. Each thread
// asks for a line of one token's stream or y, two steps at a time for the sake of DRAM's pages.
KILN_DEVICE void prefetch_tokens(const Params& params, const Task& task, int first_step) {
  const int token = task.first_token + threadIdx.x / 2;
  const bool of_y = threadIdx.x % 2 == 1;
  const bool wanted = !of_y || (params.y.data != nullptr && token % kStreams == task.stream);
  if (token >= min(params.tokens, task.first_token + kTileTokens) || !wanted) return;
  const Element* row = of_y ? params.y.at(token) : params.streams.at(token, task.stream);
#pragma unroll
  for (int step = first_step; step < first_step + 2; ++step) {
    if (step < task.steps) prefetch_to_l2(row + task.column(step));
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hyper_connection_down_mma(const __grid_constant__ Params params) {
  const Task task(params);
  join_kernel_chain();
  Tokens tokens(params, task);
  tokens.load(params, task, 0);
  copy_weights(params, task, 0);
  prefetch_tokens(params, task, 0);
  prefetch_tokens(params, task, 2);

  const int first_output = threadIdx.x / (kThreads / 2) * (kRank / 2);
  float sums[kWarpOutputs / 2] = {};
#pragma unroll 1
  for (int step = 0; step < task.steps; ++step) {
    tokens.store(params, task, step);
    tokens.load(params, task, step + 1);
    wait_for_copies<0>();
    __syncthreads();
    if (step + 1 < task.steps) copy_weights(params, task, step + 1);
    if (step % 2 == 1) prefetch_tokens(params, task, step + 3);
    u32 a[4 * kPanelSteps];
    load_warp_rows(a, token_panel(step));
    multiply_panel<kWarpOutputs>(sums, a, weight_panel(step) + first_output * kPanelRowBytes);
  }
  store_sums<kWarpOutputs>(sums, params, task, first_output,
                           first_output > 0 ? kRank + kStreams : kRank / 2);
  tokens.store_squares(params, task);
}
