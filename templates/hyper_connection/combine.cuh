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
KILN_DEVICE uint4 weigh(uint4 stream, uint4 norm_weight, float norm_offset, float& squares) {
  Chunk values = unpack_chunk(stream);
  add_dot(squares, values, values);
  const Chunk weight = unpack_chunk(norm_weight);
#pragma unroll
  for (int i = 0; i < kChunkElements; ++i) values.values[i] *= weight.values[i] + norm_offset;
  return pack_chunk(values);
}
