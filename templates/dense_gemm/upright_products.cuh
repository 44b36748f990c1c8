// The main loop of an upright tile, whose tokens are wgmma's A operand and whose weights are B.
//
// The weights then need not come in slabs of 64, and a lane has two tokens of a slab, where a
// transposed tile gives it a quarter of them all, each with an FP8 scale to fetch and multiply.
// Every sum has the same terms in the same order as there.
#pragma once

#include "common/cluster.cuh"
#include "dense_gemm/scales.cuh"

constexpr int kTokenSlabs = kTokenTile / (64 * kConsumers);  // for each warpgroup
constexpr int kSlabSums = kWeightRows / 2;                   // for each lane

using UprightSums = float[kTokenSlabs][kSlabSums];

// The first of a lane's two tokens of a slab, which are 8 apart.
KILN_DEVICE int own_token(int warpgroup, int slab) {
  return (warpgroup * kTokenSlabs + slab) * 64 + threadIdx.x / 32 % 4 * 16 + lane_index() / 4;
}

// What multiplies a lane's sums of one span and slab.
struct UprightFactors {
  // Wherever the tile starts, so many groups of 8 outputs lie in one block of weights.
  static constexpr int kRunOctets =
      (kTileOutputs % kScaleBlock == 0 ? kScaleBlock : kTileOutputs & -kTileOutputs) / 8;
  static constexpr int kHalves = kGated ? 2 : 1;
  static constexpr int kRuns = kTileOutputs / 8 / kRunOctets;

  float factors[kRuns][kHalves][2];

  KILN_DEVICE UprightFactors(u32 scales, int token) {
    const float of_tokens[] = {load_float(scales + token * 4), load_float(scales + token * 4 + 32)};
#pragma unroll
    for (int i = 0; i < kRuns * kHalves; ++i) {
      const int octet = i / kHalves * kRunOctets * kHalves + i % kHalves;
      const float of_weights = load_float(scales + Shared::kTokenScaleBytes + octet * 4);
      factors[i / kHalves][i % kHalves][0] = of_tokens[0] * of_weights;
      factors[i / kHalves][i % kHalves][1] = of_tokens[1] * of_weights;
    }
  }

  KILN_DEVICE void add(float* totals, const float* part) const {
#pragma unroll
    for (int i = 0; i < kSlabSums; ++i) {
      const int octet = i / 4;
      totals[i] = fmaf(part[i], factors[octet / kHalves / kRunOctets][octet % kHalves][i / 2 % 2],
                       totals[i]);
    }
  }

 private:
  static KILN_DEVICE float load_float(u32 address) {
    float value;
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
    return value;
  }
};

// Under kTakesTurns the warpgroups start their FP8 parts in rotation, so that one adds its part
// while the next one's runs. Each waits on a named barrier, at which the one before it arrives.
struct Turns {
  const int warpgroup;

  KILN_DEVICE void open() const {
    if (warpgroup == kConsumers - 1) pass();
  }
  KILN_DEVICE void take() const {
    if constexpr (kTakesTurns) named_barrier_sync(1 + warpgroup, 256);
  }
  KILN_DEVICE void pass() const {
    if constexpr (kTakesTurns) named_barrier_arrive(1 + (warpgroup + 1) % kConsumers, 256);
  }
  KILN_DEVICE void close() const {
    if (warpgroup == 0) take();
  }
};

// For one consumer warpgroup.
struct UprightProducts {
  const int warpgroup;  // among the consumers
  StageRing ring = Shared::ring();
  StageScales scales;
  UprightSums sums;

  KILN_DEVICE void multiply_piece() {
    if constexpr (kFp8) {
      multiply_in_spans();
    } else {
      multiply();
    }
  }

 private:
  // Without a loop around them, ptxas serialises the products. gridDim.y is a 1 that it cannot see.
  static KILN_DEVICE int steps() { return kPieceSteps > 1 ? kPieceSteps : gridDim.y; }

  KILN_DEVICE void pin_sums() {
#pragma unroll
    for (int slab = 0; slab < kTokenSlabs; ++slab) pin<kSlabSums>(sums[slab]);
  }

  // The current stage's product number k.
  KILN_DEVICE void start_product(float* target, int slab, int k, bool accumulate) const {
    const TokenTile tokens{Shared::tokens(ring.stage).row_address(0, warpgroup * kTokenSlabs * 64)};
    Wgmma<kWeightRows, false, false>::run(target, tokens.along_rows(k, slab * 64),
                                          Shared::weights(ring.stage).along_rows(k), accumulate);
  }

  KILN_DEVICE void multiply() {
    StageRing unreleased = ring;
    pin_sums();
#pragma unroll 1
    for (int step = 0; step < steps(); ++step) {
      ring.wait_until_full();
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kStageDepth / kProductDepth; ++k) {
#pragma unroll
        for (int slab = 0; slab < kTokenSlabs; ++slab) {
          start_product(sums[slab], slab, k, step > 0 || k > 0);
        }
      }
      wgmma_commit();
      ring.advance();
      wgmma_wait<1>();
      if (step > 0) release_stage<kSharingBlocks>(unreleased);
    }
    wgmma_wait<0>();
    release_stage<kSharingBlocks>(unreleased);
    pin_sums();
  }

  KILN_DEVICE void multiply_in_spans() {
    constexpr int kParts = kSpans * kTokenSlabs;
    constexpr int kProducts = kSpanDepth / kProductDepth;
    const Turns turns{warpgroup};
    float part[kSlabSums];
#pragma unroll
    for (int i = 0; i < kTokenSlabs * kSlabSums; ++i) sums[i / kSlabSums][i % kSlabSums] = 0.0f;

#pragma unroll 1
    for (int step = 0; step < steps(); ++step) {
      ring.wait_until_full();
#pragma unroll
      for (int index = 0; index < kParts; ++index) {
        const int span = index / kTokenSlabs;
        const int slab = index % kTokenSlabs;
        pin<kSlabSums>(part);
        turns.take();
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < kProducts; ++k) start_product(part, slab, span * kProducts + k, k > 0);
        wgmma_commit();
        turns.pass();
        const UprightFactors factors(scales.address(ring.stage, step, span),
                                     own_token(warpgroup, slab));
        wgmma_wait<0>();
        if (index == kParts - 1) {
          __syncwarp();
          release_stage<kSharingBlocks>(ring);
        }
        pin<kSlabSums>(part);
        factors.add(sums[slab], part);
        pin<kSlabSums>(sums[slab]);
      }
    }
    scales.pass_piece();
  }
};
