// A 16-bit residual, in chunks of 8 outputs.
#pragma once

#include "dense_gemm/layout.cuh"

// It is added to the rounded result, as a separate kernel would.
struct ElementResidual {
  const Results& results;

  KILN_DEVICE uint4 fetch(bool exists, int row, int output) const {
    constexpr u32 kMinusZeros = 0x80008000;
    if (!exists || results.residual == nullptr) {
      return {kMinusZeros, kMinusZeros, kMinusZeros, kMinusZeros};
    }
    return *reinterpret_cast<const uint4*>(static_cast<const Element*>(results.residual) +
                                           row * results.residual_stride + output);
  }

  static KILN_DEVICE uint4 add(uint4 chunk, uint4 fetched) {
    return {add_pairs(chunk.x, fetched.x), add_pairs(chunk.y, fetched.y),
            add_pairs(chunk.z, fetched.z), add_pairs(chunk.w, fetched.w)};
  }

 private:
  static KILN_DEVICE u32 add_pairs(u32 a, u32 b) {
    u32 sum;
    if constexpr (kIsBf16) {
      asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
    } else {
      asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
    }
    return sum;
  }
};
