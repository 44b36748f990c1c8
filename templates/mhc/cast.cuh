// The FP8 copy of `out`, for a sublayer whose first GEMM wants one.
#pragma once

#include "append/quantize.cuh"
#include "common/chunk.cuh"
#include "common/threads.cuh"
#include "mhc/params.h"

// For whole warps, with neighbouring chunks in neighbouring lanes. `column` is past the row's end
// in lanes that have none.
KILN_DEVICE void store_fp8(const kiln::mhc::Params& params, i64 token, int column, uint4 bits) {
  using kiln::mhc::kScaleColumns;
  const Chunk chunk = unpack_chunk(bits);
  float largest = 0;
#pragma unroll
  for (const float value : chunk.values) largest = fmaxf(largest, fabsf(value));
#pragma unroll
  for (int distance = 1; distance < kScaleColumns / kChunkElements; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  if (column >= kHidden) return;

  // Readers need a positive scale, even for zeros.
  float scale = fmaxf(Divider(kLargestFp8<kE4m3>)(largest), 0x1p-126f);
  if (params.power_of_two_scales) {
    scale = __uint_as_float((__float_as_uint(scale) + 0x007fffff) & 0x7f800000);
  }
  const Divider divide(scale);
  const auto pair = [&](int first) {
    return quantize_pair<kE4m3, (__CUDA_ARCH__ < 890)>(divide(chunk.values[first]),
                                                       divide(chunk.values[first + 1]));
  };
  *reinterpret_cast<uint2*>(params.out_fp8.at(token) + column) = {pair(0) | pair(2) << 16,
                                                                  pair(4) | pair(6) << 16};
  if (column % kScaleColumns == 0) *params.out_scales.at(token, column / kScaleColumns) = scale;
}
