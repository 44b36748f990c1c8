// Writes a GEMM's input as E4M3, with a scale for each row, so that no row's values reach another.
#include "common/chunk.cuh"
#include "common/fp8.cuh"
#include "common/threads.cuh"
#include "gemm/wgmma_params.h"

using namespace kiln::gemm;

constexpr float kLargestE4m3 = 448.0f;
constexpr float kLeastMagnitude = 1e-30f;  // keeps the inverse scale of a row of zeros finite
constexpr int kChunks = ceil_div(kDepth / kChunkElements, kRowThreads);  // of one thread

// For the whole block.
KILN_DEVICE float row_maximum(float value) {
#pragma unroll
  for (int distance = 1; distance < kRowThreads && distance < 32; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  if constexpr (kRowThreads > 32) {
    constexpr int kRowWarps = kRowThreads / 32;
    __shared__ float of_warps[kThreads / 32];
    if (lane_index() == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kRowWarps; ++warp) {
      value = fmaxf(value, of_warps[threadIdx.x / kRowThreads * kRowWarps + warp]);
    }
  }
  return value;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    gemm_quantize(const __grid_constant__ QuantizeParams params) {
  const i64 row = i64{blockIdx.x} * (kThreads / kRowThreads) + threadIdx.x / kRowThreads;
  const auto column = [](int chunk) {
    return (chunk * kRowThreads + threadIdx.x % kRowThreads) * kChunkElements;
  };
  const auto has = [&](int chunk) { return row < params.rows && column(chunk) < kDepth; };
  // The GEMM behind starts at once, to fetch weights. Of what the kernel ahead writes, it reads
  // nothing before its own wait.
  let_next_kernel_start();
  if (!params.x_is_old) wait_for_previous_kernel();

  const float fixed = params.fixed_scale != nullptr ? *params.fixed_scale : 0.0f;
  const Element* source = params.x + row * params.x_stride;
  uint4 bits[kChunks];
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    bits[chunk] = has(chunk) ? *reinterpret_cast<const uint4*>(source + column(chunk)) : uint4{};
  }
  float largest = kLeastMagnitude;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const Chunk elements = unpack_chunk(bits[chunk]);
#pragma unroll
    for (const float value : elements.values) largest = fmaxf(largest, fabsf(value));
  }
  largest = row_maximum(largest);

  const float scale = fixed != 0.0f ? fixed : largest * (1.0f / kLargestE4m3);
  const float inverse = __frcp_rn(scale);
  if (has(0) && column(0) == 0) params.scales[row] = scale;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const Chunk elements = unpack_chunk(bits[chunk]);
    const auto four_bytes = [&](const float* v) {
      return pack_e4m3(v[0] * inverse, v[1] * inverse, v[2] * inverse, v[3] * inverse);
    };
    const uint2 bytes{four_bytes(elements.values), four_bytes(elements.values + 4)};
    if (has(chunk)) *reinterpret_cast<uint2*>(params.bytes + row * kPitch + column(chunk)) = bytes;
  }
  // That wait must cover the kernel ahead too.
  if (blockIdx.x == 0) wait_for_previous_kernel();
}
