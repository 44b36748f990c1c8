// What happens to a chunk of a stream ahead of the projections, the same in every kernel.
#pragma once

#include "hyper_connection/params.h"
#include "residual/arithmetic.cuh"

using namespace kiln::hyper_connection;

KILN_DEVICE uint4 combine(uint4 stream, float inject, uint4 y) {
  Chunk sum = unpack_chunk(stream);
  add_scaled(sum, inject, unpack_chunk(y));
  return pack_chunk(sum);
}

// Times the norm's weight, but not yet divided by the RMS, which is not known until the stream
// ends.
KILN_DEVICE u32 weigh(u32 pair, u32 norm_weight, float& squares) {
  const float2 values = unpack(pair);
  squares = fmaf(values.y, values.y, fmaf(values.x, values.x, squares));
  const u32 addend = kZeroCentered ? pair : 0;
  u32 weighed;
  if constexpr (kIsBf16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(weighed) : "r"(pair), "r"(norm_weight), "r"(addend));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(weighed) : "r"(pair), "r"(norm_weight), "r"(addend));
  }
  return weighed;
}

KILN_DEVICE uint4 weigh(uint4 stream, uint4 norm_weight, float& squares) {
  return {weigh(stream.x, norm_weight.x, squares), weigh(stream.y, norm_weight.y, squares),
          weigh(stream.z, norm_weight.z, squares), weigh(stream.w, norm_weight.w, squares)};
}
