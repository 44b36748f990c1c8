// A warp's 16 x 8 x 16 product. With g = lane / 4 and q = lane % 4, accumulator i holds row
// g + 8(i / 2) and column 2q + i % 2; B register i holds column g and rows 8i + 2q and the next.
#pragma once

#include "common/numeric.cuh"

#define KILN_MMA(type)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <bool kBf16 = kIsBf16>
KILN_DEVICE void mma(float* d, const u32* a, const u32* b) {
  if constexpr (kBf16) {
    KILN_MMA("bf16");
  } else {
    KILN_MMA("f16");
  }
}

// Transposes an 8 x 8 matrix of elements, of which each lane holds a pair.
KILN_DEVICE u32 transpose_matrix(u32 pair) {
  u32 transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(pair));
  return transposed;
}
