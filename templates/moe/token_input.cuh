// The token path's input rows in shared memory, and their products with a step of weights.
#pragma once

#include "common/chunk.cuh"
#include "gemm/portable_slab.cuh"

// One instruction widens two FP8 weights to fp16, where bf16 takes four. So the input is staged as
// fp16, each unit under a power of two of its own.
constexpr bool kHalfProducts = kIsFp8 && __CUDA_ARCH__ >= 890;

// At most kMostRows rows, padded with zeros to whole steps, and then the units' scales.
template <int kMostRows>
struct InputRows {
  static constexpr u32 kRowUnits = kSteps * kStepUnits;
  static constexpr u32 kUnitChunks = kUnitDepth / kChunkElements;
  static constexpr u32 kRowChunks = kRowUnits * kUnitChunks;
  static constexpr int kScalesOffset = kMostRows * kRowChunks * 16;
  static constexpr int kBytes = kScalesOffset + kIsFp8 * ceil_div(kMostRows * kRowUnits, 4u) * 16;

  u32 address;

  // For kStagers threads in whole warps, of which this is number `thread`.
  template <u32 kStagers>
  KILN_DEVICE void stage(const Element* rows, u32 count, u32 thread) const {
    constexpr u32 kPasses = ceil_div(kMostRows * kRowChunks, kStagers);
    constexpr u32 kTogether = kPasses < 4 ? kPasses : 4;
#pragma unroll 1
    for (u32 first = 0; first < count * kRowChunks; first += kTogether * kStagers) {
      const auto index = [&](int i) { return first + i * kStagers + thread; };
      uint4 chunks[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int column = index(i) % kRowChunks * kChunkElements;
        const bool exists = index(i) < count * kRowChunks && is_within_depth(column);
        const Element* source = rows + index(i) / kRowChunks * kDepth + column;
        chunks[i] = exists ? *reinterpret_cast<const uint4*>(source) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) put(index(i), chunks[i], index(i) < count * kRowChunks);
    }
  }

  // The weights in `step` times the input from `first_unit` on, which counts through the rows. The
  // first two lanes of each four get the sum of row lane / 4 + 8 (lane % 2).
  KILN_DEVICE float product(u32 step, u32 first_unit) const {
    const bool takes_later_row = lane_index() % 2 != 0;
    if constexpr (kHalfProducts) {
      float2 sums{};
#pragma unroll
      for (int unit = 0; unit < kStepUnits; unit += 4) add_four_units(sums, step, unit, first_unit);
      const float sum = (takes_later_row ? sums.y : sums.x) +
                        __shfl_xor_sync(kAllLanes, takes_later_row ? sums.x : sums.y, 1);
      return kStepUnits > 2 ? sum + __shfl_xor_sync(kAllLanes, sum, 2) : sum;
    } else {
      // Every column of the product is the one token's.
      float sums[4] = {};
#pragma unroll
      for (int unit = 0; unit < kStepUnits; ++unit) {
        const TokenFragments tokens(address, 0, first_unit + unit);
        WeightFragments weights;
        weights.load(step, unit);
        weights.accumulate(sums, tokens);
      }
      return takes_later_row ? sums[2] : sums[0];
    }
  }

 private:
  // For a whole warp.
  KILN_DEVICE void put(u32 index, uint4 bits, bool exists) const {
    if constexpr (kHalfProducts) {
      const Chunk chunk = unpack_chunk(bits);
      float largest = 0x1p-100f;
#pragma unroll
      for (const float value : chunk.values) largest = fmaxf(largest, fabsf(value));
#pragma unroll
      for (int distance = 1; distance < kUnitChunks; distance *= 2) {
        largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
      }
      // The largest lands between 2^14 and 2^15.
      const u32 exponent = (__float_as_uint(largest) >> 23) - 14;
      const float inverse = __uint_as_float((2 * 127 - exponent) << 23);
      const auto pair = [&](int i) {
        return pack<false>(chunk.values[i] * inverse, chunk.values[i + 1] * inverse);
      };
      bits = {pair(0), pair(2), pair(4), pair(6)};
      if (exists && index % kUnitChunks == 0) {
        shared_at<u32>(address + kScalesOffset + index / kUnitChunks * 4) = exponent << 23;
      }
    }
    if (exists) store_shared(address + index * 16, bits);
  }

  // Each pair of B's columns holds another unit of the input, so that one fragment serves four. Of
  // the four lanes that share two rows, each keeps the product of its own pair's unit.
  KILN_DEVICE void add_four_units(float2& sums, u32 step, int first, u32 first_unit) const {
    const int last = min(first + 3, kStepUnits - 1);
    const TokenFragments tokens(address, 0, first_unit + min(first + lane_index() / 8, last));
    const int own = first + lane_index() % 4;
    float2 kept{};
#pragma unroll
    for (int unit = first; unit <= last; ++unit) {
      float unscaled[4] = {};
      multiply_as_halves(unscaled, step, unit, tokens);
      if (unit == own) kept = {unscaled[0], unscaled[2]};
    }
    const int scaled = min(own, last);
    const float scale = shared_at<float>(address + kScalesOffset + (first_unit + scaled) * 4);
    const float2 of_rows =
        kIsFp8Block ? shared_at<float2>(step + kUnitScalesOffset + scaled * kUnitScaleBytes)
                    : float2{1.0f, 1.0f};
    sums = {fmaf(kept.x, scale * of_rows.x, sums.x), fmaf(kept.y, scale * of_rows.y, sums.y)};
  }

  static KILN_DEVICE void multiply_as_halves(float* sums, u32 step, int unit,
                                             const TokenFragments& tokens) {
    const u32 own = step + chunk_offset(unit, lane_index() / 4, lane_index() % 4);
    const uint4 upper = load_shared(own);
    const uint4 lower = load_shared(own + 8 * kUnitRowBytes);
    const uint2 words[] = {
        {upper.x, lower.x}, {upper.y, lower.y}, {upper.z, lower.z}, {upper.w, lower.w}};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      asm("{\n"
          ".reg .b16 bytes<4>;\n"
          ".reg .b32 a<4>;\n"
          "mov.b32 {bytes0, bytes2}, %4;\n"
          "mov.b32 {bytes1, bytes3}, %5;\n"
          "cvt.rn.f16x2.e4m3x2 a0, bytes0;\n"
          "cvt.rn.f16x2.e4m3x2 a1, bytes1;\n"
          "cvt.rn.f16x2.e4m3x2 a2, bytes2;\n"
          "cvt.rn.f16x2.e4m3x2 a3, bytes3;\n"
          "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {a0, a1, a2, a3}, "
          "{%6, %7}, {%0, %1, %2, %3};\n"
          "}"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(words[k].x), "r"(words[k].y), "r"(tokens.b[2 * k]), "r"(tokens.b[2 * k + 1]));
    }
  }
};
