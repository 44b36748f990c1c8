// One projection of every expert, as a persistent grouped GEMM on 16-bit or on FP8 operands.
#pragma once

#include "gemm/wgmma_load.cuh"
#include "gemm/wgmma_products.cuh"
#include "gemm/wgmma_writer.cuh"

struct Consumer {
  const WgmmaParams& params;
  const int warpgroup;  // among the consumers
  Store output{Shared::staging(warpgroup), warpgroup};
  ScaleRing scale_ring = Shared::scale_ring();
  WriterRing writer_ring = Shared::writer_ring(warpgroup);
  Products<Shared, kSteps, 64> products{warpgroup};

  KILN_DEVICE void run(Walk walk) {
    for (Destination to{params}; kWriterWarps ? !walk.done() : to.has_more(walk);) {
      const Tile tile = walk.next();
      output.fetch_biases(params.epilogue, tile);
      if constexpr (kHasScales) scale_ring.wait_until_full();
      const TileScales scales(scale_ring);
      products.multiply_narrowest(__shfl_sync(kAllLanes, tile.rows, 0), scales);
      const auto factors = [&](int first) { return scales.of_tokens(first); };
      if constexpr (kWriterWarps) {
        hand_to_writer(output, products.sums, factors, params.epilogue, tile, writer_ring);
      } else {
        output.store(products.sums, factors, params.epilogue, tile, to.origin(), params.out_stride);
      }
      if constexpr (kHasScales) scale_ring.release();
    }
  }
};

KILN_DEVICE void prepare(const WgmmaParams& params) {
  if constexpr (!kMulticast) trap_unless_shared_base_holds();
  prefetch_tensor_map(params.weights);
  if constexpr (!kGathers) prefetch_tensor_map(params.contiguous_x);
  Shared::ring().init(kProducerArrivals, kSharingBlocks * kConsumerWarps);
  if constexpr (kHasScales) Shared::scale_ring().init(32, kConsumerWarps);
  for (int warpgroup = 0; kWriterWarps && warpgroup < kConsumers; ++warpgroup) {
    Shared::writer_ring(warpgroup).init(4, 1);
  }
}

KILN_DEVICE void produce(const WgmmaParams& params, int warp) {
  constexpr int kFirstWriter = 2;
  if constexpr (kGathers) {
    produce_gathered(params, walk_of(params), warp);
  } else if (warp == 0) {
    if (elect_one()) produce_weights(params, walk_of(params));
  } else if (warp == kScaleWarp) {
    produce_contiguous_tokens(params, walk_of(params));
  } else if (warp < kFirstWriter + kConsumers) {
    if constexpr (kWriterWarps) write_tiles(params, walk_of(params), warp - kFirstWriter);
  }
}

KILN_DEVICE void run_gemm(const WgmmaParams& params) {
  if (threadIdx.x == 0) prepare(params);
  publish_barriers();
  if constexpr (kMulticast) cluster_sync();
  if (!params.grouping_is_old) wait_for_previous_kernel();

  constexpr bool kMoveRegisters = kConsumerRegisters > kProducerRegisters;
  const int warp = warp_index();
  if (warp < 4) {
    if constexpr (kMoveRegisters) give_registers_down_to<kProducerRegisters>();
    produce(params, warp);
  } else {
    if constexpr (kMoveRegisters) take_registers_up_to<kConsumerRegisters>();
    const Walk walk = walk_of(params);
    join_kernel_chain();
    Consumer consumer{params, warp / 4 - 1};
    consumer.run(walk);
  }
  // A block must outlive the other's arrivals on its barriers.
  if constexpr (kMulticast) {
    __syncwarp();
    cluster_sync();
  }
}
