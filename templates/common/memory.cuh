// Moving data: shared memory by 32-bit address, swizzled rows, matrix loads and stores, cp.async.
#pragma once

#include "common/numeric.cuh"

// The 128-byte swizzle repeats every 1,024 bytes, and tiles must start on a repeat.
extern __shared__ __align__(1024) unsigned char dynamic_shared[];

KILN_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// The offset of a row's 16-byte chunk under the 128-byte swizzle of TMA and wgmma.
template <int kRowBytes = 128>
KILN_DEVICE u32 swizzled(int row, int chunk) {
  static_assert(kRowBytes % 128 == 0);
  return row * kRowBytes + (chunk ^ (row & 7)) * 16;
}

// Swizzled rows of any length in 16-byte chunks, padded with zeros to whole 32-byte MMA steps.
template <int kFilledBytes, int kPaddedChunks = ceil_div(kFilledBytes, 32) * 2>
struct PaddedRows {
  static constexpr int kFilledChunks = kFilledBytes / 16;
  static constexpr int kChunks = kPaddedChunks;
  static constexpr int kPitch = ceil_div(kChunks, 8) * 128;
  // Of a warp, that copy one row together.
  static constexpr int kLanes = kChunks > 16 ? 32 : kChunks > 8 ? 16 : kChunks > 4 ? 8 : 4;

  static KILN_DEVICE u32 offset(int row, int chunk) { return swizzled<kPitch>(row, chunk); }
  static KILN_DEVICE bool is_filled(int chunk) {
    return kFilledChunks == kChunks || chunk < kFilledChunks;
  }
};

KILN_DEVICE void store_shared(u32 address, uint4 chunk) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(chunk.x),
               "r"(chunk.y), "r"(chunk.z), "r"(chunk.w)
               : "memory");
}

KILN_DEVICE uint4 load_shared(u32 address) {
  uint4 value;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(address)
               : "memory");
  return value;
}

KILN_DEVICE void zero_shared_chunk(u32 address) {
  asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(address) : "memory");
}

// In the matrix operations, lane l gives the address of row l % 8 of the 8 x 8 matrix l / 8.
KILN_DEVICE void load_matrices(u32* m, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(address)
               : "memory");
}

KILN_DEVICE void load_matrices_transposed(u32* m, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(address)
               : "memory");
}

KILN_DEVICE void store_matrices(u32 address, const u32* m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

KILN_DEVICE void store_matrices_transposed(u32 address, u32 first) {
  asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(address),
               "r"(first)
               : "memory");
}

KILN_DEVICE void store_matrices_transposed(u32 address, u32 first, u32 second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address),
               "r"(first), "r"(second)
               : "memory");
}

// L2 eviction policies, as createpolicy encodes them. Data that is read once streams 1% faster when
// it is evicted first.
constexpr u64 kEvictNormal = 0x1000000000000000;
constexpr u64 kEvictFirst = 0x12F0000000000000;

// Copies 16 bytes, or writes zeros without touching `source`.
template <bool kReadOnce = false>
KILN_DEVICE void copy_chunk_async(u32 address, const void* source, bool valid) {
  if constexpr (kReadOnce && __CUDA_ARCH__ == 900) {
    // With a policy, ptxas 13.0 makes an illegal instruction of an address that it can split into a
    // register and a uniform part. The mask changes no address, but prevents that.
    asm volatile(
        "{\n"
        ".reg .b32 whole;\n"
        "and.b32 whole, %0, 0x0ffffff0;\n"
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [whole], [%1], 16, %2, %3;\n"
        "}" ::"r"(address),
        "l"(source), "r"(valid ? 16 : 0), "l"(kEvictFirst)
        : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address),
                 "l"(source), "r"(valid ? 16 : 0)
                 : "memory");
  }
}

KILN_DEVICE void copy_word_async(u32 address, const void* source, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(source),
               "r"(valid ? 4 : 0)
               : "memory");
}

KILN_DEVICE void copy_two_words_async(u32 address, const void* source, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(address), "l"(source),
               "r"(valid ? 8 : 0)
               : "memory");
}

KILN_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroupsInFlight>
KILN_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsInFlight) : "memory");
}

// Predicated: for a plain `if`, the compiler makes a branch and moves the address arithmetic into
// it.
KILN_DEVICE void store_chunk_if(bool condition, void* target, uint4 chunk) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.b32 wanted, %0, 0;\n"
      "@wanted st.global.v4.b32 [%1], {%2, %3, %4, %5};\n"
      "}" ::"r"(int{condition}),
      "l"(target), "r"(chunk.x), "r"(chunk.y), "r"(chunk.z), "r"(chunk.w)
      : "memory");
}

// Whole 16-byte chunks. It does nothing before Hopper.
KILN_DEVICE void prefetch_range_to_l2(const void* address, u32 bytes) {
  if constexpr (__CUDA_ARCH__ >= 900) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
  }
}

KILN_DEVICE void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

KILN_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
