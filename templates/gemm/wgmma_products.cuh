// The main loop of the wgmma GEMMs, grouped and dense.
//
// The product is transposed: weights are the A operand and tokens the B operand, whose width wgmma
// lets each tile choose. A tile of 3 rows pays for 8. A row's products are summed in the order of K
// at every width.
#pragma once

#include "common/cluster.cuh"
#include "gemm/wgmma_stages.cuh"

// For one consumer warpgroup. A tile takes kSteps stages.
//
// FP8 needs `scales`, whose of_part(stage, step, span of the stage, slab of the tile) gives a Part,
// which may prepare() while that span's products run, and then adds them to the totals. With
// kLieInStage, it reads the stage to do so.
template <typename Shared, int kSteps, int kWidestWaiting>
struct Products {
  const int warpgroup;  // among the consumers
  StageRing ring = Shared::ring();
  float sums[kSlabs][kTokenTile / 2];

  // `rows` is uniform.
  template <int kWidth = kTokenTile, typename Scales>
  KILN_DEVICE void multiply_narrowest(int rows, const Scales& scales) {
    if constexpr (kWidth > kTokenStep) {
      if (rows <= kWidth - kTokenStep) return multiply_narrowest<kWidth - kTokenStep>(rows, scales);
    }
    if constexpr (kFp8) {
      multiply_in_spans<kWidth>(scales);
    } else {
      multiply<kWidth>();
    }
  }

 private:
  // Without a loop around them, ptxas serialises the products. gridDim.y is a 1 that it cannot see.
  static KILN_DEVICE int steps() { return kSteps > 1 ? kSteps : gridDim.y; }

  template <int kWidth>
  KILN_DEVICE void pin_sums() {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) pin<kWidth / 2>(sums[slab]);
  }

  // The current stage's product number k.
  template <int kWidth>
  KILN_DEVICE void start_product(float* target, int slab, int k, bool accumulate) const {
    const WeightTile weights{Shared::weights(ring.stage).row_address(0, warpgroup * kSlabs * 64)};
    Wgmma<kWidth, false, false>::run(target, weights.along_rows(k, slab * 64),
                                     Shared::tokens(ring.stage).along_rows(k), accumulate);
  }

  template <int kWidth>
  KILN_DEVICE void multiply() {
    // Narrow tiles wait on memory, and do better to free each stage at once than to overlap steps.
    constexpr bool kOverlapSteps = kWidth > kWidestWaiting;
    StageRing unreleased = ring;
    pin_sums<kWidth>();
#pragma unroll 1
    for (int step = 0; step < steps(); ++step) {
      ring.wait_until_full();
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kStageDepth / kProductDepth; ++k) {
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          start_product<kWidth>(sums[slab], slab, k, step > 0 || k > 0);
        }
      }
      wgmma_commit();
      ring.advance();
      wgmma_wait<kOverlapSteps ? 1 : 0>();
      if (!kOverlapSteps || step > 0) release_stage<kSharingBlocks>(unreleased);
    }
    if constexpr (kOverlapSteps) {
      wgmma_wait<0>();
      release_stage<kSharingBlocks>(unreleased);
    }
    pin_sums<kWidth>();
  }

  // A part is one span of one slab. Narrow tiles start all of a stage's parts together; wide ones
  // have registers for one, and the other warpgroup keeps the tensor cores busy while it is added.
  template <int kWidth, typename Scales>
  KILN_DEVICE void multiply_in_spans(const Scales& scales) {
    constexpr int kCount = kWidth / 2;
    constexpr int kParts = kSpans * kSlabs;
    constexpr int kTogether = kParts * kCount <= kPartRegisters ? kParts : 1;
    constexpr int kProducts = kSpanDepth / kProductDepth;
    float parts[kTogether][kCount];
#pragma unroll
    for (int i = 0; i < kSlabs * kCount; ++i) sums[i / kCount][i % kCount] = 0.0f;

#pragma unroll 1
    for (int step = 0; step < steps(); ++step) {
      ring.wait_until_full();
#pragma unroll
      for (int first = 0; first < kParts; first += kTogether) {
        typename Scales::Part part_scales[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          part_scales[i] = scales.of_part(ring.stage, step, (first + i) / kSlabs,
                                          warpgroup * kSlabs + (first + i) % kSlabs);
          pin<kCount>(parts[i]);
        }
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < kProducts; ++k) {
#pragma unroll
          for (int i = 0; i < kTogether; ++i) {
            start_product<kWidth>(parts[i], (first + i) % kSlabs,
                                  (first + i) / kSlabs * kProducts + k, k > 0);
          }
        }
        wgmma_commit();
#pragma unroll
        for (auto& part_scale : part_scales) part_scale.template prepare<kCount>();
        wgmma_wait<0>();
        if (!Scales::kLieInStage && first + kTogether == kParts)
          release_stage<kSharingBlocks>(ring);
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          float* totals = sums[(first + i) % kSlabs];
          pin<kCount>(parts[i]);
          part_scales[i].template add<kCount>(totals, parts[i]);
          pin<kCount>(totals);
        }
      }
      if constexpr (Scales::kLieInStage) {
        __syncwarp();
        release_stage<kSharingBlocks>(ring);
      }
    }
  }
};
