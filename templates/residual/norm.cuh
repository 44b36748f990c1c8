// The RMSNorm that turns a team's row into a sublayer's input.
#pragma once

#include "residual/arithmetic.cuh"
#include "residual/team.cuh"

// Leaves `row` normalised. Without a `weight`, it is stored as it is.
template <int kWidth, int kBlocks, int kChunks>
KILN_DEVICE void store_normalized(Team<kWidth, kBlocks>& team, Chunk (&row)[kChunks],
                                  const Element* weight, float eps, Element* out) {
  if (weight != nullptr) {
    uint4 weights[kChunks];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      weights[i] = load_chunk_if(team.has(i), weight + team.column(i));
      add_dot(squares, row[i], row[i]);
    }
    const float factor = inverse_rms<kWidth>(team.sum(squares), eps);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      row[i] = product(row[i], scaled(factor, unpack_chunk(weights[i])));
    }
  }
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    store_chunk_if(team.has(i), out + team.column(i), pack_chunk(row[i]));
  }
}

// The first tokens would otherwise meet the weight's trip from DRAM at the very end.
template <int kWidth>
KILN_DEVICE void prefetch_norm_weight(const Element* weight) {
  constexpr int kLineElements = 64;
  if (weight == nullptr) return;
#pragma unroll 1
  for (int column = threadIdx.x * kLineElements; column < kWidth;
       column += kThreads * kLineElements) {
    prefetch_to_l2(weight + column);
  }
}
