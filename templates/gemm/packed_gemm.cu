// One projection of every expert, as a persistent grouped GEMM on packed 4-bit weights.
//
// The product is transposed: tokens are the B operand, whose width each tile chooses, and weights
// the A operand, which consumers widen in registers. Each warpgroup takes kBands bands. Products go
// in batches of kBatchSteps x 16 of K through two sets of A registers, so that one batch is widened
// while the one before it runs.
#include "gemm/packed_gemm_load.cuh"

constexpr int kBlockBatches = kPackedSteps / kBatchSteps;
constexpr int kBatches = kPanels * kBlockBatches;  // of a stage
// kOverlapStages lets a batch outlast its stage. ptxas then serialises the products (C7513), unless
// the loop writes each set of registers just once.
static_assert(kPackedSteps % kBatchSteps == 0 && (!kOverlapStages || kBatches == 2));

struct Consumer {
  using Fragments = u32[kBatchSteps][kBands][4];

  const PackedGemmParams& params;
  const int warp;  // among the consumers
  Store output{Shared::staging(warp / 4), warp / 4};
  StageRing ring = Shared::ring();
  float sums[kBands][kTokenTile / 2];

  KILN_DEVICE void run(Walk walk) {
    while (!walk.done()) {
      const Tile tile = walk.next();
      output.fetch_biases(params.epilogue, tile);
      float2 factors[kBands];
      read_row_factors(factors);
      multiply_narrowest<kTokenTile>(__shfl_sync(kAllLanes, tile.rows, 0));
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
#pragma unroll
        for (int i = 0; i < kTokenTile / 2; ++i) {
          sums[band][i] *= i / 2 % 2 == 0 ? factors[band].x : factors[band].y;
        }
      }
      output.store(
          sums, [&](int first) { return row_weights(tile, first); }, params.epilogue, tile,
          params.out, params.out_stride);
    }
  }

 private:
  KILN_DEVICE int first_band() const { return warp / 4 * kBands; }

  // Of this lane's two rows in each band. They come with a tile's first stage.
  KILN_DEVICE void read_row_factors(float2 (&factors)[kBands]) const {
    ring.wait_until_full();
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const unsigned char* of_band =
          dynamic_shared + Shared::factors_offset(ring.stage, first_band() + band);
      factors[band] = reinterpret_cast<const float2*>(of_band)[threadIdx.x % 128 / 4];
    }
  }

  // Of this lane's two tokens among the 8 from `first` on.
  KILN_DEVICE float2 row_weights(const Tile& tile, int first) const {
    if constexpr (!kWeighsRows) return {1.0f, 1.0f};
    const float* weights = params.grouping.row_weights + tile.first_row;
    const int row = first + lane_index() % 4 * 2;
    return {weights[min(row, tile.rows - 1)], weights[min(row + 1, tile.rows - 1)]};
  }

  template <int kWidth>
  KILN_DEVICE void multiply_narrowest(int rows) {
    if constexpr (kWidth > kLeastWidth) {
      if (rows <= kWidth - kTokenStep) return multiply_narrowest<kWidth - kTokenStep>(rows);
    }
    multiply<kWidth>();
  }

  template <int kWidth>
  KILN_DEVICE void pin_sums() {
#pragma unroll
    for (int band = 0; band < kBands; ++band) pin<kWidth / 2>(sums[band]);
  }

  KILN_DEVICE void load_slabs(int panel, PackedSlab (&slabs)[kBands]) const {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const int offset = Shared::band_offset(ring.stage, first_band() + band);
      slabs[band] = load_packed_slab(dynamic_shared + offset + panel * kPackedBlockBytes, warp % 4);
    }
  }

  static KILN_DEVICE void widen_batch(const PackedSlab (&slabs)[kBands], int first_step,
                                      Fragments& fragments) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const SlabScales scales = widen_scales(slabs[band]);
#pragma unroll
      for (int i = 0; i < kBatchSteps; ++i) {
        widen_step(slabs[band], scales, first_step + i, fragments[i][band]);
        pin<4>(fragments[i][band]);
      }
    }
  }

  // `first_step` counts through the stage.
  template <int kWidth>
  KILN_DEVICE void start_batch(const Fragments& fragments, int first_step, bool accumulate) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kBatchSteps; ++i) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        Wgmma<kWidth, true, false>::run(sums[band], fragments[i][band],
                                        Shared::tokens(ring.stage).along_rows(first_step + i),
                                        accumulate || i > 0);
      }
    }
    wgmma_commit();
  }

  template <int kWidth>
  KILN_DEVICE void multiply() {
    // Without a loop around them, ptxas serialises the products. gridDim.y is a 1 that it cannot
    // see.
    const int steps = kSteps > 1 ? kSteps : gridDim.y;
    StageRing unreleased = ring;
    Fragments fragments[2];
    pin_sums<kWidth>();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      ring.wait_until_full();
      PackedSlab slabs[kBands];
      load_slabs(0, slabs);
#pragma unroll
      for (int batch = 0; batch < kBatches; ++batch) {
        const bool last = batch + 1 == kBatches;
        widen_batch(slabs, batch % kBlockBatches * kBatchSteps, fragments[batch % 2]);
        if (!last && (batch + 1) % kBlockBatches == 0) load_slabs(batch / kBlockBatches + 1, slabs);
        start_batch<kWidth>(fragments[batch % 2], batch * kBatchSteps, step > 0 || batch > 0);
        if (kOverlapStages || (batch > 0 && !last)) wgmma_wait<1>();
        if (kOverlapStages && batch == 0 && step > 0) unreleased.release();
      }
      ring.advance();
      if constexpr (!kOverlapStages) finish_stage(unreleased);
    }
    if constexpr (kOverlapStages) finish_stage(unreleased);
    pin_sums<kWidth>();
  }

  static KILN_DEVICE void finish_stage(StageRing& unreleased) {
    wgmma_wait<0>();
    unreleased.release();
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    gemm_packed(const __grid_constant__ PackedGemmParams params) {
  if (threadIdx.x == 0) {
    trap_unless_shared_base_holds();
    if constexpr (!kGathers) prefetch_tensor_map(params.contiguous_x);
    Shared::ring().init(kProducerArrivals, 4 * kConsumers);
  }
  publish_barriers();
  if (!params.grouping_is_old) wait_for_previous_kernel();

  constexpr bool kMoveRegisters = kConsumerRegisters > kProducerRegisters;
  const int warp = warp_index();
  if (warp < 4) {
    if constexpr (kMoveRegisters) give_registers_down_to<kProducerRegisters>();
    if constexpr (kGathers) {
      produce_gathered(params, Walk(params.grouping), warp);
    } else {
      produce_contiguous(params, Walk(params.grouping), warp);
    }
  } else {
    if constexpr (kMoveRegisters) take_registers_up_to<kConsumerRegisters>();
    const Walk walk(params.grouping);
    join_kernel_chain();
    Consumer consumer{params, warp - 4};
    consumer.run(walk);
  }
}
