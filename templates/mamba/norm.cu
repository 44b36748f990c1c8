// Mamba-2's RMSNorm of the gated output, in place. A block takes one group of one token.
#include "common/chunk.cuh"
#include "mamba/recurrence.cuh"

constexpr int kWidth = kChannels / kNormGroups;
constexpr int kChunks = ceil_div(kWidth / kChunkElements, kThreads);  // of one thread

extern "C" __global__ void __launch_bounds__(kThreads)
    mamba_norm(const __grid_constant__ Params params) {
  __shared__ float warp_sums[kThreads / 32];
  join_kernel_chain();
  const int token = blockIdx.x / kNormGroups;
  const int first_channel = blockIdx.x % kNormGroups * kWidth;
  const auto column = [](int chunk) { return (chunk * kThreads + threadIdx.x) * kChunkElements; };
  Element* row = row_of(params.out, token) + first_channel;

  Pairs<kChunkElements> chunks[kChunks] = {};
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (column(i) < kWidth) chunks[i] = Pairs<kChunkElements>::load(row + column(i));
  }
  const StateRequest request = request_near(params.batch, token);
  if (token < request.begin || token >= request.end) return;

  float squares = 0;
#pragma unroll
  for (const auto& chunk : chunks) {
    const Floats<kChunkElements> y = widen(chunk);
#pragma unroll
    for (const float value : y.values) squares = fmaf(value, value, squares);
  }
  const float scale = rsqrtf(block_prefix_sum(squares, warp_sums).total / kWidth + params.norm_eps);
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (column(i) >= kWidth) break;
    const auto weights =
        load_weights<kChunkElements>(params.norm_weight, first_channel + column(i));
    Floats<kChunkElements> y = widen(chunks[i]);
#pragma unroll
    for (int j = 0; j < kChunkElements; ++j) y[j] *= scale * weights[j];
    narrow(y).store(row + column(i));
  }
}
