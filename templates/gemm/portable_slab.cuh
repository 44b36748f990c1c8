// Weights of every format as the A operand of mma.sync, by way of shared memory.
//
// A slab is 16 weight rows: 16 outputs, or if gated the gate rows of 8 outputs and then their up
// rows. A unit is 64 of K. One warp copies a step of kStepUnits units, which lies in kSlabStepBytes
// as every unit's values, every unit's scales, and room for the rows' scales.
#pragma once

#include "common/memory.cuh"
#include "common/mma.cuh"
#include "gemm/packed.cuh"
#include "gemm/portable_params.h"

// As in the host's WeightFormat.
constexpr bool kIsFp8Tensor = kFormat == 1;
constexpr bool kIsFp8Block = kFormat == 3;
constexpr bool kIsPacked = kFormat >= PackedLayout::kMxfp4;
constexpr bool kIsFp8 = kFormat != 0 && !kIsPacked;
constexpr bool kHasRowScales = kFormat != 0 && !kIsFp8Block;

constexpr int kSlabRows = 16;
constexpr int kSlabOutputs = kGated ? 8 : 16;
constexpr int kSlabs = ceil_div(kOutputs, kSlabOutputs);  // of an expert
constexpr int kUnitDepth = 64;
constexpr int kStepDepth = kStepUnits * kUnitDepth;
constexpr int kSteps = ceil_div(kDepth, kStepDepth);

constexpr int kUnitRowBytes = kIsPacked ? 32 : kIsFp8 ? 64 : 128;
constexpr int kUnitBytes = kSlabRows * kUnitRowBytes;
constexpr int kUnitScaleBytes = kIsPacked ? kPackedSlabScaleBytes : kIsFp8Block ? 8 : 0;
constexpr int kUnitScalesOffset = kStepUnits * kUnitBytes;
constexpr int kRowScalesOffset = kUnitScalesOffset + kStepUnits * kUnitScaleBytes;
static_assert(kRowScalesOffset + (kHasRowScales ? 4 * kSlabRows : 0) <= kSlabStepBytes);
static_assert(kOutputs % 8 == 0 && kStepUnits <= 16);

KILN_DEVICE bool is_within_depth(int column) { return kDepth % kStepDepth == 0 || column < kDepth; }

template <typename T>
KILN_DEVICE T& shared_at(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Of a row's 16 bytes in a step. Neither a warp's copies nor its reads meet in a bank.
KILN_DEVICE u32 chunk_offset(int unit, int row, int chunk) {
  return unit * kUnitBytes + (kIsFp8 ? (row ^ unit % 2) * 64 + chunk * 16 : swizzled(row, chunk));
}

struct Slab {
  const SlabSource& source;
  int expert;
  int index;  // below kSlabs

  // In the caller's weights, bias and channel scales. A row past the last repeats it.
  KILN_DEVICE int source_row(int row) const { return weight_row(output(row), kOutputs, row >= 8); }

  // With kHasRowScales, what a row's sum is still to be multiplied by.
  KILN_DEVICE const float* row_scale(int row) const {
    if constexpr (kIsPacked) {
      return reinterpret_cast<const float*>(values() + kPackedFactorsOffset) + index * kSlabRows +
             row % 8 * 2 + row / 8;
    }
    return scales() + (kIsFp8Tensor ? kGated && row >= 8 : source_row(row));
  }

  // For a whole warp. Columns past kDepth become zeros.
  template <bool kReadOnce>
  KILN_DEVICE void copy(u32 address, int step) const {
    copy_values<kReadOnce>(address, step);
    if constexpr (kIsPacked) copy_packed_scales(address + kUnitScalesOffset, step);
    if constexpr (kIsFp8Block) copy_block_scales(address + kUnitScalesOffset, step);
  }

 private:
  KILN_DEVICE const unsigned char* values() const {
    return source.values + expert * source.expert_bytes;
  }
  KILN_DEVICE const float* scales() const { return source.scales + expert * source.expert_scales; }

  KILN_DEVICE int output(int row) const {
    const int unbounded = index * kSlabOutputs + row % kSlabOutputs;
    return kOutputs % kSlabOutputs == 0 ? unbounded : min(unbounded, kOutputs - 1);
  }

  KILN_DEVICE const unsigned char* packed_step(int step) const {
    return values() + packed_block_offset(u32(index) / PackedLayout::kBandSlabs, step * kStepUnits);
  }

  template <bool kReadOnce>
  KILN_DEVICE void copy_values(u32 address, int step) const {
    const u32 lane = lane_index();
    if constexpr (kIsPacked) {
      const unsigned char* codes =
          packed_step(step) + packed_codes_offset(u32(index) % PackedLayout::kBandSlabs);
#pragma unroll
      for (int unit = 0; unit < kStepUnits; ++unit) {
        copy_chunk_async<kReadOnce>(address + unit * kUnitBytes + lane * 16,
                                    codes + unit * kPackedBlockBytes,
                                    is_within_depth(step * kStepDepth + unit * kUnitDepth));
      }
    } else {
      constexpr int kUnitChunks = kUnitRowBytes / 16;
      constexpr int kRowChunks = kStepUnits * kUnitChunks;
      constexpr int kRowLanes = kRowChunks % 8 == 0 ? 8 : 4;
#pragma unroll
      for (int first_row = 0; first_row < kSlabRows; first_row += 32 / kRowLanes) {
        const int row = first_row + lane / kRowLanes;
        const unsigned char* start = values() + u32(source_row(row)) * source.row_bytes +
                                     (step * kRowChunks + lane % kRowLanes) * 16;
#pragma unroll
        for (int first = 0; first < kRowChunks; first += kRowLanes) {
          const u32 chunk = first + lane % kRowLanes;
          // The layout repeats every 8 rows and 8 chunks. Untold, ptxas holds each offset in a
          // register of its own, and spills.
          const int repeats = first / 8 * kSlabRows * 128 + first_row / 8 * 8 * kUnitRowBytes;
          const u32 within = first % 8 + lane % kRowLanes;
          const u32 offset = chunk_offset(within / kUnitChunks, first_row % 8 + lane / kRowLanes,
                                          within % kUnitChunks);
          copy_chunk_async<kReadOnce>(
              address + offset + repeats, start + first * 16,
              is_within_depth(step * kStepDepth + chunk * (kUnitDepth / kUnitChunks)));
        }
      }
    }
  }

  KILN_DEVICE void copy_packed_scales(u32 address, int step) const {
    constexpr u32 kUnitWords = kPackedSlabScaleBytes / 4;
    const unsigned char* start = packed_step(step) + PackedLayout::kBlockCodeBytes +
                                 u32(index) % PackedLayout::kBandSlabs * kPackedSlabScaleBytes;
#pragma unroll
    for (int first = 0; first < kStepUnits * kUnitWords; first += 32) {
      const u32 word = first + lane_index();
      const int unit = word / kUnitWords;
      if (unit >= kStepUnits) break;
      copy_word_async(address + word * 4, start + unit * kPackedBlockBytes + word % kUnitWords * 4,
                      is_within_depth(step * kStepDepth + unit * kUnitDepth));
    }
  }

  // Each half of a unit lies in one block.
  KILN_DEVICE void copy_block_scales(u32 address, int step) const {
    const u32 lane = lane_index();
    const int block_row = weight_row(u32(output(lane % 2 * 8)) / kOutputBlock,
                                     ceil_div(kOutputs, kOutputBlock), lane % 2);
    const u32 column = step * kStepDepth + lane / 2 * kUnitDepth;
    const float* scale =
        scales() + block_row * ceil_div(kDepth, kDepthBlock) + column / kDepthBlock;
    if (lane < 2 * kStepUnits) copy_word_async(address + lane * 4, scale, is_within_depth(column));
  }
};

// The B operand: one unit of eight rows of elements, `pitch` bytes apart. Against FP8, a lane takes
// 16 consecutive columns of both operands, which permutes K alike in the two.
struct TokenFragments {
  u32 b[8];

  KILN_DEVICE TokenFragments(u32 rows, int pitch, int unit) {
    const u32 lane = lane_index();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (kIsFp8) {
        const uint4 v =
            load_shared(rows + lane / 4 * pitch + unit * 128 + lane % 4 * 32 + half * 16);
        b[4 * half] = v.x, b[4 * half + 1] = v.y, b[4 * half + 2] = v.z, b[4 * half + 3] = v.w;
      } else {
        load_matrices(b + 4 * half,
                      rows + lane % 8 * pitch + unit * 128 + half * 64 + lane / 8 * 16);
      }
    }
  }
};

// As widen(), but for two neighbouring bytes, in four instructions. The first extends their signs.
KILN_DEVICE u32 widen_neighbours(u32 bytes, bool high) {
  constexpr u32 kRebias = kIsBf16 ? 0x7b807b80 : 0x5c005c00;  // 2^120 or 2^8
  u32 pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(bytes), "r"(high ? 0xb3a2 : 0x9180));
  return multiply_pairs(kIsBf16 ? pair << 4 & 0x87f087f0 : pair << 7 & 0xbf80bf80, kRebias);
}

// The A operand: one unit of a slab.
struct WeightFragments {
  u32 a[4][4];
  float2 block_scales;  // of rows 0 to 7, and 8 to 15

  KILN_DEVICE void load(u32 step, int unit) {
    const u32 lane = lane_index();
    const u32 unit_scales = step + kUnitScalesOffset + unit * kUnitScaleBytes;
    if constexpr (kIsPacked) {
      PackedSlab slab{load_shared(step + unit * kUnitBytes + lane * 16)};
      // They are found as those of a block's first slab.
      load_packed_scales(&shared_at<unsigned char>(unit_scales) - PackedLayout::kBlockCodeBytes, 0,
                         slab);
      const SlabScales scales = widen_scales(slab);
#pragma unroll
      for (int k = 0; k < 4; ++k) widen_step(slab, scales, k, a[k]);
    } else if constexpr (kIsFp8) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 v = load_shared(step + chunk_offset(unit, lane / 4, lane % 4) + half * 8 * 64);
        const u32 words[] = {v.x, v.y, v.z, v.w};
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          a[k][half] = widen_neighbours(words[k], false);
          a[k][half + 2] = widen_neighbours(words[k], true);
        }
      }
      if constexpr (kIsFp8Block) block_scales = shared_at<float2>(unit_scales);
    } else {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        load_matrices(a[k], step + chunk_offset(unit, lane % 16, 2 * k + lane / 16));
      }
    }
  }

  KILN_DEVICE void accumulate(float* sums, const TokenFragments& tokens) const {
    float unscaled[4] = {};
#pragma unroll
    for (int k = 0; k < 4; ++k) mma(kIsFp8Block ? unscaled : sums, a[k], tokens.b + 2 * k);
    if constexpr (kIsFp8Block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i] = fmaf(unscaled[i], i < 2 ? block_scales.x : block_scales.y, sums[i]);
      }
    }
  }
};
