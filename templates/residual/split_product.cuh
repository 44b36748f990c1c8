// The dot products of eight float32 weight rows with eight rows of elements, on tensor cores.
//
// Each weight is split into an element and a remainder, which keeps 16 bits or more. Rows 0 to 7 of
// the A operand are elements, and 8 to 15 their remainders. A sum may run in any order, so lane
// 4g + q takes chunk q of 32 columns in row g of both sides, which is two steps' registers.
#pragma once

#include "common/mma.cuh"
#include "residual/arithmetic.cuh"

constexpr float kRemainderScale = 2048;  // lifts fp16 remainders out of the subnormals

struct SplitPair {
  u32 elements;
  u32 remainders;

  KILN_DEVICE SplitPair(float low, float high) : elements(pack(low, high)) {
    const float2 rounded = unpack(elements);
    remainders = pack((low - rounded.x) * kRemainderScale, (high - rounded.y) * kRemainderScale);
  }
};

struct SplitWeights {
  u32 a[kChunkElements];

  SplitWeights() = default;

  KILN_DEVICE explicit SplitWeights(const Chunk& weights) {
#pragma unroll
    for (int i = 0; i < kChunkElements; i += 2) {
      const SplitPair pair(weights.values[i], weights.values[i + 1]);
      a[i] = pair.elements;
      a[i + 1] = pair.remainders;
    }
  }
};

struct SplitSums {
  float d[4] = {};

  KILN_DEVICE void add(const SplitWeights& weights, uint4 row) {
    const u32 b[] = {row.x, row.y, row.z, row.w};
    mma(d, weights.a, b);
    mma(d, weights.a + 4, b + 2);
  }

  // Over only eight columns, of which the lane has 2q and the next.
  KILN_DEVICE void add(SplitPair weights, u32 row) {
#define KILN_HALF_MMA(type)                                      \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type      \
      ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])           \
      : "r"(weights.elements), "r"(weights.remainders), "r"(row))
    if constexpr (kIsBf16) {
      KILN_HALF_MMA("bf16");
    } else {
      KILN_HALF_MMA("f16");
    }
  }

  // Of weight row g and element row 2q + i.
  KILN_DEVICE float total(int i) const { return fmaf(d[2 + i], 1 / kRemainderScale, d[i]); }
};
