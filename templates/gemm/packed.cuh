// From packed 4-bit weights (see packed_layout.h) to the A registers of m16k16 products, which are
// the same for mma.sync and for a warp of wgmma:
//
//   const PackedSlab slab = load_packed_slab(block, slab_in_band);  // global or shared memory
//   const SlabScales scales = widen_scales(slab);
//   for step in 0..3: widen_step(slab, scales, step, a), then multiply by K's 16 * step onwards
//   sums of rows g and g + 8 *= the pair of row factors at 8 * slab_in_expert + g
//
// With g = lane / 4 and q = lane % 4, word `step` of a lane's codes holds four pairs; pair r is row
// g + 8(r % 2), columns 16 step + 8(r / 2) + 2q and the next.
//
// FP4 weights come out exact: the row factor takes whatever of the scale the element's range could
// not, and NVFP4's global scale. Only in fp16, an MXFP4 group 2^24 below its row's largest rounds.
// An int4 weight is (code - zero point) * scale rounded once, the scale being an element.
#pragma once

#include "common/fp8.cuh"
#include "common/threads.cuh"
#include "gemm/activation.cuh"
#include "gemm/packed_layout.h"

constexpr PackedLayout kPacked{kFormat, kGated ? 2 * kOutputs : kOutputs, kDepth, kGroupSize};
constexpr int kPackedBands = kPacked.bands();
constexpr int kPackedBlocks = kPacked.blocks();
constexpr int kPackedBlockBytes = kPacked.block_bytes();
constexpr int kPackedGroups = kPacked.block_groups();
constexpr int kPackedSlabScaleBytes = kPacked.slab_scale_bytes();
constexpr i64 kPackedFactorsOffset = kPacked.factors_offset();
constexpr i64 kPackedExpertBytes = kPacked.expert_bytes();
constexpr int kPackedSteps = PackedLayout::kBlockDepth / 16;
constexpr bool kPackedInt4 = kFormat == PackedLayout::kInt4;

// An E2M1 code in these bits of an element stands for 2^-126 (bf16) or 2^-14 of its value.
constexpr u32 kFp4Bits = kIsBf16 ? 0x81c081c0 : 0x8e008e00;
// An FP4 scale is 8 bits of an element: bf16's exponent for MXFP4, else five bits of exponent and
// three of mantissa. In bf16, NVFP4's exponent has three ones above those.
constexpr bool kFp4ScaleIsLow = kIsBf16 && kFormat == PackedLayout::kNvfp4;
constexpr u32 kFp4ScaleBits = kFp4ScaleIsLow ? 0x0ff00ff0 : 0x7f807f80;
constexpr u32 kFp4ScaleOnes = kFp4ScaleIsLow ? 0x70007000 : 0;

// A lane's share of 16 rows x 64 of K, as stored. Scales pair row g, low, with row g + 8.
struct PackedSlab {
  // FP4: a word has one group's pair in kFp4ScaleBits, and the next's there once rotated by 8.
  static constexpr int kScaleWords = kPackedInt4 ? kPackedGroups : kPackedGroups / 2;

  uint4 codes;
  u32 scales[kScaleWords];
  u32 zero_points;  // int4: a byte for each group
};

// Offsets in a block of this lane's share. A slab's zero points follow its scales.
KILN_DEVICE int packed_codes_offset(int slab) {
  return slab * PackedLayout::kSlabCodeBytes + lane_index() * 16;
}

KILN_DEVICE int packed_scales_offset(int slab) {
  return PackedLayout::kBlockCodeBytes + slab * kPackedSlabScaleBytes +
         lane_index() / 4 * 4 * PackedSlab::kScaleWords;
}

KILN_DEVICE int packed_zero_points_offset(int slab) {
  return PackedLayout::kBlockCodeBytes + slab * kPackedSlabScaleBytes +
         (32 + lane_index() / 4) * kPackedGroups;
}

// From the start of an expert.
KILN_DEVICE i64 packed_block_offset(int band, int block) {
  return i64{band * kPackedBlocks + block} * kPackedBlockBytes;
}

// Fills in all but the codes, for a caller that loads those its own way.
KILN_DEVICE void load_packed_scales(const unsigned char* block, int slab, PackedSlab& into) {
  const unsigned char* scales = block + packed_scales_offset(slab);
  if constexpr (PackedSlab::kScaleWords == 2) {
    const uint2 words = *reinterpret_cast<const uint2*>(scales);
    into.scales[0] = words.x;
    into.scales[PackedSlab::kScaleWords - 1] = words.y;
  } else {
    into.scales[0] = *reinterpret_cast<const u32*>(scales);
  }
  if constexpr (kPackedInt4) {
    const unsigned char* zeros = block + packed_zero_points_offset(slab);
    into.zero_points = kPackedGroups == 2 ? *reinterpret_cast<const Element*>(zeros) : *zeros;
  }
}

KILN_DEVICE PackedSlab load_packed_slab(const unsigned char* block, int slab) {
  PackedSlab loaded{*reinterpret_cast<const uint4*>(block + packed_codes_offset(slab))};
  load_packed_scales(block, slab, loaded);
  return loaded;
}

// (bits & kMask) | kOnes in one instruction; given two immediates, the compiler makes two.
template <u32 kMask, u32 kOnes>
KILN_DEVICE u32 mask_and_set(u32 bits) {
  if constexpr (kOnes == 0) return bits & kMask;
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "n"(kMask), "n"(kOnes));
  return result;
}

// Costs nothing: the instruction that takes it selects the half.
KILN_DEVICE u32 repeat_half(u32 pair, bool high) {
  u32 lows, highs;
  asm("{\n"
      ".reg .b16 low, high;\n"
      "mov.b32 {low, high}, %2;\n"
      "mov.b32 %0, {low, low};\n"
      "mov.b32 %1, {high, high};\n"
      "}"
      : "=r"(lows), "=r"(highs)
      : "r"(pair));
  return high ? highs : lows;
}

KILN_DEVICE u32 subtract_pairs(u32 a, u32 b) {
  constexpr u32 kMinusOnes = 0xbf80bf80;
  u32 difference;
  if constexpr (kIsBf16) {
    asm("fma.rn.bf16x2 %0, %2, %3, %1;" : "=r"(difference) : "r"(a), "r"(b), "r"(kMinusOnes));
  } else {
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  }
  return difference;
}

// The low nibble of each half, plus 128 (bf16) or 1024.
KILN_DEVICE u32 biased_nibbles(u32 bits) {
  return mask_and_set<0x000f000f, kIsBf16 ? 0x43004300 : 0x64006400>(bits);
}

// Pairs of elements, for rows g and g + 8.
struct SlabScales {
  u32 scales[kPackedGroups];
  u32 zero_points[kPackedGroups];  // int4, biased as the codes are
};

KILN_DEVICE SlabScales widen_scales(const PackedSlab& slab) {
  SlabScales wide{};
#pragma unroll
  for (int group = 0; group < kPackedGroups; ++group) {
    if constexpr (kPackedInt4) {
      wide.scales[group] = slab.scales[group];
      const u32 both = kPackedGroups == 1 ? slab.zero_points : slab.zero_points >> 8 * group & 0xff;
      wide.zero_points[group] = biased_nibbles(both * 0x1001);
    } else {
      const u32 word = slab.scales[group / 2];
      wide.scales[group] = mask_and_set<kFp4ScaleBits, kFp4ScaleOnes>(
          group % 2 == 0 ? word : __funnelshift_l(word, word, 8));
    }
  }
  return wide;
}

// Four copies of kFp4Bits cannot tile a word, so some pairs are in two pieces. Either way this is
// five logic instructions and four shifts, of which those to the left can use the FMA pipe.
KILN_DEVICE void spread_fp4(u32 word, u32* pairs) {
  pairs[0] = word & kFp4Bits;
  if constexpr (kIsBf16) {
    pairs[1] = __funnelshift_r(word, word, 4) & kFp4Bits;
    pairs[2] = word << 6 & kFp4Bits;
    pairs[3] = (word << 2 & 0x80c080c0) | (word >> 6 & 0x01000100);
  } else {
    u32 rest;  // each byte's sign from the first, and its other bits from the second
    asm("lop3.b32 %0, %1, %2, 0x80808080, 0xe4;" : "=r"(rest) : "r"(word << 7), "r"(word >> 3));
    pairs[1] = word << 8 & kFp4Bits;
    pairs[2] = rest & kFp4Bits;
    pairs[3] = rest << 8 & kFp4Bits;
  }
}

// The inverse of spread_fp4.
KILN_DEVICE u32 interleave_fp4(const u32* pairs) {
  if constexpr (kIsBf16) {
    return pairs[0] | __funnelshift_l(pairs[1], pairs[1], 4) | pairs[2] >> 6 |
           (pairs[3] & 0x80c080c0) >> 2 | (pairs[3] & 0x01000100) << 6;
  } else {
    const u32 rest = pairs[2] | pairs[3] >> 8;
    return pairs[0] | pairs[1] >> 8 | (rest & 0x80808080) >> 7 | (rest & 0x0e0e0e0e) << 3;
  }
}

// Writes the four A registers of one step, which must be a constant once unrolled.
KILN_DEVICE void widen_step(const PackedSlab& slab, const SlabScales& scales, int step, u32* a) {
  const u32 words[] = {slab.codes.x, slab.codes.y, slab.codes.z, slab.codes.w};
  const int group = step * kPackedGroups / kPackedSteps;
  if constexpr (!kPackedInt4) spread_fp4(words[step], a);
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    if constexpr (kPackedInt4) {
      a[r] = subtract_pairs(biased_nibbles(words[step] >> 4 * r),
                            repeat_half(scales.zero_points[group], r % 2));
    }
    a[r] = multiply_pairs(a[r], repeat_half(scales.scales[group], r % 2));
  }
}
