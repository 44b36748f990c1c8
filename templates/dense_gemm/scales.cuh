// FP8 scales, which land no later than their stage: one for each token and span, and one for each
// block of weights.
#pragma once

#include "dense_gemm/layout.cuh"

// The index of a token's scale within a span's. A lane's four tokens among 16 lie together,
// unless the tile is upright.
KILN_DEVICE int token_place(u32 token) {
  if constexpr (kUpright) return token;
  return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
}

// For one warp. Copies the scales of kScaleSteps of the block's steps, from `step` and `slot` on.
// Neighbouring lanes take a token's neighbouring scales, since each cache line that a copy touches
// costs a turn of the shared memory that the products read. Past the tensors' edges the products
// are zero, and the last scale serves.
KILN_DEVICE void copy_scales(const WgmmaParams& params, const Tile& tile, int step, u32 slot) {
  constexpr int kBlocks = ceil_div(kDepth, kScaleBlock);  // along K
  constexpr int kRowsTogether = 32 / kScaleSteps;
  const int ahead = lane_index() % kScaleSteps;
  const int own_row = lane_index() / kScaleSteps;
  if (kScaleSteps > 1 && step + ahead >= first_step() + kBlockSteps) return;
  const InputScales& x_scales = params.x_scales;
#pragma unroll
  for (int span = 0; span < kSpans; ++span) {
    const int block = min((step + ahead) * kSpans + span, kBlocks - 1);
    const u32 target = Shared::scales((slot + ahead) % kScaleSlots, span);
#pragma unroll
    for (int first = 0; first < kWeightRows / 8; first += kRowsTogether) {
      const u32 octet = first + own_row;
      const int output = tile.first_output + (kGated ? octet / 2 : octet) * 8;
      const int row = weight_row(min(output, kOutputs - 1) / kScaleBlock,
                                 ceil_div(kOutputs, kScaleBlock), octet % 2 != kUpLeads);
      if (octet < kWeightRows / 8) {
        copy_word_async(target + Shared::kTokenScaleBytes + octet * 4,
                        params.weight_scales + row * kBlocks + block, true);
      }
    }
    const float* source = x_scales.values + (tile.first_row + own_row) * x_scales.row_stride +
                          block * x_scales.block_stride;
#pragma unroll
    for (int first = 0; first < kTokenTile; first += kRowsTogether) {
      if (first < tile.rows - own_row) {
        copy_word_async(target + (token_place(first) + token_place(own_row)) * 4, source, true);
      }
      source += kRowsTogether * x_scales.row_stride;
    }
  }
}

// What Products asks of scales, for one piece of a tile.
struct StageScales {
  static constexpr bool kLieInStage = true;

  u32 first_slot = 0;

  KILN_DEVICE void pass_piece() { first_slot = (first_slot + kPieceSteps) % kScaleSlots; }

  KILN_DEVICE u32 address(int stage, int step, int span) const {
    return Shared::scales(kScaleSteps == 1 ? stage : (first_slot + step) % kScaleSlots, span);
  }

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

  KILN_DEVICE Part of_part(int stage, int step, int span, int slab) const {
    const u32 scales = address(stage, step, span);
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
