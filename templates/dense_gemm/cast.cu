// Gives the input the form that the GEMM multiplies: E4M3 with a scale for each row's 128 inputs
// under kQuantizes, else 16 bits. No row's values reach another.
#include "common/chunk.cuh"
#include "common/fp8.cuh"
#include "common/threads.cuh"
#include "dense_gemm/params.h"

using namespace kiln::dense_gemm;

constexpr int kBlocks = ceil_div(kDepth, kScaleBlock);  // of a row
constexpr int kLaneValues = 2 * kChunkElements;
constexpr int kBlockLanes = kScaleBlock / kLaneValues;

// For whole warps. Returns the block's scale.
KILN_DEVICE float quantize(const uint4* elements, uint4* bytes, bool exists) {
  constexpr float kLargestE4m3 = 448.0f;
  constexpr float kLeastMagnitude = 1e-30f;  // keeps the inverse scale of zeros finite
  const Chunk low = unpack_chunk(exists ? elements[0] : uint4{});
  const Chunk high = unpack_chunk(exists ? elements[1] : uint4{});
  float largest = kLeastMagnitude;
#pragma unroll
  for (int i = 0; i < kChunkElements; ++i) {
    largest = fmaxf(largest, fmaxf(fabsf(low.values[i]), fabsf(high.values[i])));
  }
#pragma unroll
  for (int distance = 1; distance < kBlockLanes; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  const float scale = largest * (1.0f / kLargestE4m3);
  const float inverse = __frcp_rn(scale);
  const auto four_bytes = [&](const float* v) {
    return pack_e4m3(v[0] * inverse, v[1] * inverse, v[2] * inverse, v[3] * inverse);
  };
  if (exists) {
    *bytes = {four_bytes(low.values), four_bytes(low.values + 4), four_bytes(high.values),
              four_bytes(high.values + 4)};
  }
  return scale;
}

KILN_DEVICE uint4 dequantize(u32 low, u32 high, float scale) {
  Chunk chunk = unpack_chunk(widen_eight<kE4m3>(low, high));
#pragma unroll
  for (float& value : chunk.values) value *= scale;
  return pack_chunk(chunk);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    dense_gemm_cast(const __grid_constant__ CastParams params) {
  const u64 unit = u64{blockIdx.x} * (kThreads / kBlockLanes) + threadIdx.x / kBlockLanes;
  const i64 row = unit / kBlocks;
  const int block = unit % kBlocks;
  const int column = block * kScaleBlock + threadIdx.x % kBlockLanes * kLaneValues;
  const bool exists = row < params.rows && column < kDepth;
  auto* elements = reinterpret_cast<uint4*>(params.elements + row * params.element_stride + column);
  auto* bytes = reinterpret_cast<uint4*>(params.bytes + row * params.byte_stride + column);
  float* scale =
      params.scales.values + row * params.scales.row_stride + block * params.scales.block_stride;
  join_kernel_chain();

  if constexpr (kQuantizes) {
    const float found = quantize(elements, bytes, exists);
    if (exists && column % kScaleBlock == 0) *scale = found;
  } else if (exists) {
    const uint4 codes = *bytes;
    const float given = *scale;
    elements[0] = dequantize(codes.x, codes.y, given);
    elements[1] = dequantize(codes.z, codes.w, given);
  }
}
