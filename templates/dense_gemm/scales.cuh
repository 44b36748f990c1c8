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
  struct Part {
    u32 of_tokens;
    float2 of_rows;

    template <int kCount>
    KILN_DEVICE void add(float* totals, const float* part) const {
      uint4 tokens[ceil_div(kCount, 8)];
#pragma unroll
      for (int i = 0; i < kCount; i += 8) tokens[i / 8] = load_shared(of_tokens + i * 8);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const uint4& four = tokens[i / 8];
        const u32 token = i % 8 < 4 ? (i % 2 == 0 ? four.x : four.y) : i % 2 == 0 ? four.z : four.w;
        // Without a gate, a lane's two rows lie in one block.
        const float row = kGated && i / 2 % 2 == 1 ? of_rows.y : of_rows.x;
        totals[i] = fmaf(part[i], __uint_as_float(token) * row, totals[i]);
      }
    }
  };

  KILN_DEVICE Part of_part(int stage, int /*step*/, int span, int slab) const {
    const u32 scales = Shared::scales(stage, span);
    const int warp = threadIdx.x / 32 % 4;
    Part part{scales + lane_index() % 4 * 16};
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                 : "=f"(part.of_rows.x), "=f"(part.of_rows.y)
                 : "r"(scales + Shared::kTokenScaleBytes + (slab * 4 + warp) * 8)
                 : "memory");
    return part;
  }
};
