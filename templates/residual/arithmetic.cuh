// Arithmetic on chunks, and their way in from global memory.
#pragma once

#include "common/chunk.cuh"
#include "common/threads.cuh"

// What four lanes hold of one row of an mma operand, a chunk each.
constexpr int kPieceColumns = 4 * kChunkElements;

// Zeros unless `wanted`. For data that is read once, and should not push weights out of L1.
KILN_DEVICE uint4 stream_chunk_if(bool wanted, const void* source) {
  uint4 bits{};
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.b32 wanted, %4, 0;\n"
      "@wanted ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%5];\n"
      "}"
      : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
      : "r"(int{wanted}), "l"(source)
      : "memory");
  return bits;
}

// For data that should leave L2 before what the next kernel reads.
KILN_DEVICE void store_passing_chunk_if(bool wanted, void* target, uint4 bits) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.b32 wanted, %0, 0;\n"
      "@wanted st.global.cs.v4.b32 [%1], {%2, %3, %4, %5};\n"
      "}" ::"r"(int{wanted}),
      "l"(target), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w)
      : "memory");
}

KILN_DEVICE uint4 load_chunk_if(bool wanted, const Element* source) {
  return wanted ? *reinterpret_cast<const uint4*>(source) : uint4{};
}

KILN_DEVICE Chunk load_floats_if(bool wanted, const float* source) {
  if (!wanted) return {};
  const float4 low = reinterpret_cast<const float4*>(source)[0];
  const float4 high = reinterpret_cast<const float4*>(source)[1];
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

KILN_DEVICE void add_dot(float& sum, const Chunk& a, const Chunk& b) {
#pragma unroll
  for (int i = 0; i < kChunkElements; ++i) sum = fmaf(a.values[i], b.values[i], sum);
}

KILN_DEVICE void add_scaled(Chunk& sum, float factor, const Chunk& term) {
#pragma unroll
  for (int i = 0; i < kChunkElements; ++i) {
    sum.values[i] = fmaf(factor, term.values[i], sum.values[i]);
  }
}

KILN_DEVICE void add_to(float4& sum, float4 term) {
  sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
}

KILN_DEVICE Chunk scaled(float factor, Chunk chunk) {
#pragma unroll
  for (float& value : chunk.values) value *= factor;
  return chunk;
}

KILN_DEVICE Chunk product(Chunk a, const Chunk& b) {
#pragma unroll
  for (int i = 0; i < kChunkElements; ++i) a.values[i] *= b.values[i];
  return a;
}

// Adds up the lanes whose indices differ only in the bits from kFrom to below kTo.
template <int kFrom, int kTo = 32>
KILN_DEVICE float sum_lanes(float value) {
#pragma unroll
  for (int distance = kFrom; distance < kTo; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Hides that the bits are those unpacked earlier, whose floats would take twice the registers.
KILN_DEVICE Chunk unpack_again(uint4& bits) {
  asm volatile("" : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w));
  return unpack_chunk(bits);
}

template <int kCount>
KILN_DEVICE float inverse_rms(float sum_of_squares, float eps) {
  return rsqrtf(fmaf(sum_of_squares, 1.0f / kCount, eps));
}

KILN_DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-kLog2E * x)); }
