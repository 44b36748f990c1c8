// Adding the sublayer's output to a stream, with the same bits whichever kernel does it.
#pragma once

#include "hyper_connection/params.h"
#include "residual/arithmetic.cuh"

using namespace kiln::hyper_connection;

KILN_DEVICE uint4 combine(uint4 stream, float inject, uint4 y) {
  Chunk sum = unpack_chunk(stream);
  add_scaled(sum, inject, unpack_chunk(y));
  return pack_chunk(sum);
}
