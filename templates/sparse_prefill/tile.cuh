// A tile of keys or values in shared memory, and a warp's products of 16 rows with it. With kWgmma,
// the four warps of a warpgroup must come together.
#pragma once

#include "common/memory.cuh"
#include "common/mma.cuh"
#include "common/threads.cuh"
#include "common/wgmma.cuh"

constexpr int kPanels = kHeadDim / kPanelElements;
constexpr int kRowLanes = 8;  // that copy a row together

// For kRowLanes neighbouring lanes. A row that is not valid becomes zeros.
template <bool kReadOnce, int kRows>
KILN_DEVICE void copy_row(PanelTile<kRows> target, int row, int lane, const char* source,
                          bool valid) {
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    copy_chunk_async<kReadOnce>(target.row_address(panel, 0) + swizzled(row, lane),
                                source + panel * kPanelRowBytes + lane * 16, valid);
  }
}

// The left operand is in registers. The right one is K, whose rows are the result's columns, or V,
// whose rows are summed over. With kAdds, the product adds to the result.
template <bool kOverKeys, bool kAdds = false, int kKeys>
KILN_DEVICE void multiply(float* result, u32* left, PanelTile<kKeys> right) {
  constexpr int kColumns = kOverKeys ? kHeadDim : kKeys;
  constexpr int kSteps = (kOverKeys ? kKeys : kHeadDim) / kMmaDepth;
  if constexpr (kWgmma) {
    pin<4 * kSteps>(left);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Wgmma<kColumns, true, kOverKeys>::run(
          result, left + 4 * step, kOverKeys ? right.across_rows(step) : right.along_rows(step),
          kAdds || step > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin<kColumns / 2>(result);
  } else {
    const int lane = lane_index();
    // Every other address follows from this one, which saves the registers for several.
    const u32 own = right.address + (kOverKeys ? swizzled(lane % 16, lane / 16)
                                               : swizzled(lane / 16 * 8 + lane % 8, lane / 8 % 2));
    const auto address = [&](int dims, int keys) {  // both in sixteens
      return PanelTile<kKeys>{own ^ dims % 4 * 32}.row_address(dims / 4, 16 * keys);
    };
#pragma unroll
    for (int i = 0; !kAdds && i < kColumns / 2; ++i) result[i] = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int part = 0; part < kColumns / 16; ++part) {
        u32 fragments[4];
        if constexpr (kOverKeys) {
          load_matrices_transposed(fragments, address(part, step));
        } else {
          load_matrices(fragments, address(step, part));
        }
        mma(result + 8 * part, left + 4 * step, fragments);
        mma(result + 8 * part + 4, left + 4 * step, fragments + 2);
      }
    }
  }
}

// Four neighbouring lanes share a row of scores, and a lane's pairs of it lie 4 apart.
template <int kKeys>
KILN_DEVICE float row_maximum(const float* scores) {
  float maximum = fmaxf(scores[0], scores[1]);
#pragma unroll
  for (int i = 4; i < kKeys / 2; i += 4) maximum = fmaxf(maximum, fmaxf(scores[i], scores[i + 1]));
  maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, 1));
  return fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, 2));
}

KILN_DEVICE float row_sum(float own) {
  own += __shfl_xor_sync(kAllLanes, own, 1);
  return own + __shfl_xor_sync(kAllLanes, own, 2);
}
