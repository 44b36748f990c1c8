// FP8 scales, which travel with their stage: one for each token and span, and one for each block of
// weights.
#pragma once

#include "dense_gemm/layout.cuh"

struct StageScales {
  static constexpr int kBlocks = ceil_div(kDepth, kScaleBlock);  // along K
  static constexpr bool kLieInStage = true;

  // For one warp. Past the tensors' edges the products are zero, and the last scale serves.
  static KILN_DEVICE void copy(const WgmmaParams& params, const Tile& tile, int step, int stage) {
    const int lane = lane_index();
    const int output = tile.first_output + (kGated ? lane / 2 : lane) * 8;
    const float* of_weights =
        params.weight_scales + kBlocks * weight_row(min(output, kOutputs - 1) / kScaleBlock,
                                                    ceil_div(kOutputs, kScaleBlock),
                                                    lane % 2 != kUpLeads);
    const float* of_tokens =
        params.x_scales.values + (tile.first_row + lane) * params.x_scales.row_stride;
    // A lane's four tokens among 16 lie together.
    const int place = lane / 16 * 16 + lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2;
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const int block = min(step * kSpans + span, kBlocks - 1);
      const u32 target = Shared::scales(stage, span);
      if (lane < kTileSlabs * 8) {
        copy_word_async(target + Shared::kTokenScaleBytes + lane * 4, of_weights + block, true);
      }
      const float* source = of_tokens + block * params.x_scales.block_stride;
#pragma unroll
      for (int first = 0; first < kTokenTile; first += 32) {
        if (first + lane < tile.rows) copy_word_async(target + (first + place) * 4, source, true);
        source += 32 * params.x_scales.row_stride;
      }
    }
  }

  // What Products asks of scales.
  // It works in groups of 16 tokens, which are 8 of a lane's sums.
  struct Part {
    u32 of_tokens;
    float2 of_rows;
    float factors[ceil_div(kTokenTile, 16)][8];

    // A narrow tile hides the fetch behind its products. A wide one lacks the registers.
    template <int kCount>
    KILN_DEVICE void prepare() {
      if constexpr (kCount <= 8) fetch(0);
    }

    template <int kCount>
    KILN_DEVICE void add(float* totals, const float* part) {
#pragma unroll
      for (int group = 0; kCount > 8 && group * 8 < kCount; ++group) fetch(group);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        // Without a gate, a lane's two rows lie in one block.
        totals[i] = fmaf(part[i], factors[i / 8][kGated ? i % 8 : i & 5], totals[i]);
      }
    }

   private:
    KILN_DEVICE void fetch(int group) {
      const uint4 four = load_shared(of_tokens + group * 64);
      const u32 tokens[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        factors[group][i] =
            __uint_as_float(tokens[i / 4 * 2 + i % 2]) * (i / 2 % 2 == 0 ? of_rows.x : of_rows.y);
      }
    }
  };

  KILN_DEVICE Part of_part(int stage, int /*step*/, int span, int slab) const {
    const u32 scales = Shared::scales(stage, span);
    const int warp = threadIdx.x / 32 % 4;
    Part part;
    part.of_tokens = scales + lane_index() % 4 * 16;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                 : "=f"(part.of_rows.x), "=f"(part.of_rows.y)
                 : "r"(scales + Shared::kTokenScaleBytes + (slab * 4 + warp) * 8)
                 : "memory");
    return part;
  }
};
