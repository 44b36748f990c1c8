// A tile's scales and row weights. They pass through shared memory in a ring of their own, so that
// they are fetched as far ahead as the weights and no consumer waits on global memory.
#pragma once

#include "gemm/wgmma_layout.cuh"

constexpr bool kHasScales = kFp8 || kWeighsRows;

struct TileScales {
  // Weight scales are pairs, for a lane's two rows: [slab][row pair or span].
  static constexpr int kPairsPerSlab = kFormat == kChannelScales ? 32
                                       : kFormat == kBlockScales ? kSteps * kSpans
                                                                 : 1;
  static constexpr int kTokenScales = kFp8 * kTileSlabs * kPairsPerSlab * sizeof(float2);
  static constexpr int kRowWeights = kTokenScales + kFp8 * kTokenTile * sizeof(float);
  static constexpr int kBytes = kRowWeights + kWeighsRows * kTokenTile * sizeof(float);
  static_assert(Shared::kScales + kScaleSlots * kBytes <= kSharedBytes);

  u32 address;

  KILN_DEVICE explicit TileScales(const ScaleRing& ring)
      : address(Shared::at(Shared::kScales + ring.stage * kBytes)) {}

  // For one warp.
  KILN_DEVICE void copy(const WgmmaParams& params, const Tile& tile) const {
    if constexpr (kFp8) copy_weight_scales(params, tile);
#pragma unroll 1
    for (int row = lane_index(); row < tile.rows; row += 32) {
      const int slot = tile.first_row + row;
      if constexpr (kFp8) {
        const int x_row = kGathers ? params.grouping.row_tokens[slot] : slot;
        copy_word_async(address + kTokenScales + row * 4, params.x_scales + x_row, true);
      }
      if constexpr (kWeighsRows) {
        copy_word_async(address + kRowWeights + row * 4, params.grouping.row_weights + slot, true);
      }
    }
  }

  // What Products asks of scales.
  static constexpr bool kLieInStage = false;

  struct Part {
    float2 of_rows;

    template <int kCount>
    KILN_DEVICE void prepare() {}

    template <int kCount>
    KILN_DEVICE void add(float* totals, const float* part) const {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        totals[i] = fmaf(part[i], i / 2 % 2 == 0 ? of_rows.x : of_rows.y, totals[i]);
      }
    }
  };

  KILN_DEVICE Part of_part(int /*stage*/, int step, int span, int slab) const {
    const int pair = kFormat == kChannelScales ? own_row_pair()
                     : kFormat == kBlockScales ? step * kSpans + span
                                               : 0;
    return {load_pair((slab * kPairsPerSlab + pair) * sizeof(float2))};
  }

  // For this lane's two tokens among the 8 from `first` on.
  KILN_DEVICE float2 of_tokens(int first) const {
    const int offset = (first + lane_index() % 4 * 2) * sizeof(float);
    const float2 scales = kFp8 ? load_pair(kTokenScales + offset) : float2{1.0f, 1.0f};
    const float2 weights = kWeighsRows ? load_pair(kRowWeights + offset) : float2{1.0f, 1.0f};
    return {scales.x * weights.x, scales.y * weights.y};
  }

 private:
  KILN_DEVICE float2 load_pair(int offset) const {
    float2 pair;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                 : "=f"(pair.x), "=f"(pair.y)
                 : "r"(address + offset)
                 : "memory");
    return pair;
  }

  static KILN_DEVICE int scale_row(int output, bool is_up) {
    if constexpr (kFormat == kTensorScales) return kGated && is_up;
    if constexpr (kFormat == kChannelScales) return weight_row(output, kOutputs, is_up);
    return weight_row(output / kOutputBlock, ceil_div(kOutputs, kOutputBlock), is_up);
  }

  // Past the weights' edges the products are zero, and the last scale serves.
  KILN_DEVICE void copy_weight_scales(const WgmmaParams& params, const Tile& tile) const {
    constexpr int kBlocks = kFormat == kBlockScales ? ceil_div(kDepth, kSpanDepth) : 1;
    const float* of_expert = params.weight_scales + tile.expert * params.scale_expert_stride;
    const int half = lane_index() % 2;
#pragma unroll 1
    for (u32 pair = lane_index() / 2; pair < kTileSlabs * kPairsPerSlab; pair += 16) {
      const int in_slab = pair % kPairsPerSlab;
      const int output = tile.first_output + pair / kPairsPerSlab * kSlabOutputs +
                         (kFormat == kChannelScales ? output_in_slab(in_slab, half) : 0);
      const int row = scale_row(min(output, kOutputs - 1), half != kUpLeads);
      copy_word_async(address + pair * sizeof(float2) + half * sizeof(float),
                      of_expert + row * kBlocks + min(in_slab, kBlocks - 1), true);
    }
  }
};
