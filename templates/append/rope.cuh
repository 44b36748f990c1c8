// Rotary embedding of a row's first kRopeDim elements, a chunk at a time. Angle i turns the pair
// (2i, 2i + 1) if kRopeInterleaved, else the pair (i, i + kRopeDim / 2).
#pragma once

#include "common/chunk.cuh"
#include "common/rope_table.cuh"

// Four entries of the table.
KILN_DEVICE float4 load_quad(const kiln::RopeTable& table, i64 offset) {
  if (table.is_float32) {
    return *reinterpret_cast<const float4*>(static_cast<const float*>(table.data) + offset);
  }
  const uint2 bits =
      *reinterpret_cast<const uint2*>(static_cast<const Element*>(table.data) + offset);
  const float2 low = unpack(bits.x), high = unpack(bits.y);
  return {low.x, low.y, high.x, high.y};
}

// The cosine, or the sine, for each element of a chunk.
KILN_DEVICE Chunk load_factors(const kiln::RopeTable& table, i64 offset) {
  const float4 a = load_quad(table, offset);
  if constexpr (kRopeInterleaved) {
    return {{a.x, a.x, a.y, a.y, a.z, a.z, a.w, a.w}};
  } else {
    const float4 b = load_quad(table, offset + 4);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
}

// `own` is the chunk at `column` of `row`.
KILN_DEVICE Chunk rotate(const Chunk& own, const Element* row, int column,
                         const kiln::RopeTable& table, int position) {
  constexpr int kAngles = kRopeDim / 2;
  const bool upper_half = column >= kAngles;
  const int angle = kRopeInterleaved ? column / 2 : upper_half ? column - kAngles : column;
  const Chunk cos = load_factors(table, position * table.stride + angle);
  const Chunk sin = load_factors(table, position * table.stride + angle + kAngles);

  Chunk partners = own;
  if constexpr (!kRopeInterleaved) {
    // A neighbouring lane loads the same bytes, so they cost no further traffic.
    const int opposite = upper_half ? angle : angle + kAngles;
    partners = unpack_chunk(*reinterpret_cast<const uint4*>(row + opposite));
  }
  Chunk rotated;
#pragma unroll
  for (int i = 0; i < kChunkElements; ++i) {
    const bool second = kRopeInterleaved ? i % 2 == 1 : upper_half;
    const float term = partners.values[kRopeInterleaved ? i ^ 1 : i] * sin.values[i];
    rotated.values[i] = fmaf(own.values[i], cos.values[i], second ? term : -term);
  }
  return rotated;
}
