// out = activation(x W^T + bias) + residual, as a persistent GEMM on 16-bit or on FP8 operands.
#pragma once

#include "dense_gemm/exchange.cuh"
#include "dense_gemm/load.cuh"
#include "dense_gemm/store.cuh"
#include "gemm/wgmma_products.cuh"

constexpr int kWidestWaiting = 16;

struct Consumer {
  const WgmmaParams& params;
  const int warpgroup;  // among the consumers
  Store store{Shared::staging(warpgroup), warpgroup};
  Products<Shared, kPieceSteps, kWidestWaiting> products{warpgroup};
  StageScales scales;

  KILN_DEVICE void run() {
    Walk walk{params};
    if constexpr (kSpreadsPieces) {
      share_tile(walk.next());
    } else {
      while (!walk.done()) finish_tile(walk.next());
    }
  }

 private:
  KILN_DEVICE void multiply(const Tile& tile) {
    products.multiply_narrowest(__shfl_sync(kAllLanes, tile.rows, 0), scales);
    scales.pass_piece();
  }

  // The grid has a cluster for each tile.
  KILN_DEVICE void share_tile(const Tile& tile) {
    store.fetch_biases(params.epilogue, tile);
    multiply(tile);
    const Tile share = exchange_pieces(products.sums, tile);
    store_tile(store, products.sums, params, share);
  }

  KILN_DEVICE void finish_tile(const Tile& tile) {
    store.fetch_biases(params.epilogue, tile);
    if constexpr (kPieces == 1) {
      multiply(tile);
      store_tile(store, products.sums, params, tile);
    } else {
      constexpr int kCount = kTokenTile / 2;
      Sums totals = {};
#pragma unroll 1
      for (int piece = 0; piece < kPieces; ++piece) {
        multiply(tile);
#pragma unroll
        for (int i = 0; i < kSlabs * kCount; ++i) {
          totals[i / kCount][i % kCount] += products.sums[i / kCount][i % kCount];
        }
      }
      store_tile(store, totals, params, tile);
    }
  }
};

KILN_DEVICE void produce(const WgmmaParams& params, int warp) {
  if (warp == 0 && lane_index() == 0) produce_weights(params);
  if (warp == 1 && lane_index() == 0) produce_tokens(params);
  if (kFp8 && warp == 2) produce_scales(params);
  __syncwarp();
  if constexpr (kSpreadsPieces) {
    cluster_wait();
    cluster_sync();
  }
}

KILN_DEVICE void run_gemm(const WgmmaParams& params) {
  if (threadIdx.x == 0) {
    if constexpr (kClusterBlocks == 1) trap_unless_shared_base_holds();
    prefetch_tensor_map(params.weights);
    prefetch_tensor_map(params.x);
    Shared::ring().init(kProducerArrivals, kSharingBlocks * kConsumerWarps);
  }
  publish_barriers();
  if constexpr (kMulticast) cluster_sync();
  if constexpr (kSpreadsPieces) cluster_arrive();

  constexpr bool kMoveRegisters = kConsumerRegisters > kProducerRegisters;
  const int warp = warp_index();
  if (warp < 4) {
    if constexpr (kMoveRegisters) give_registers_down_to<kProducerRegisters>();
    produce(params, warp);
  } else {
    if constexpr (kMoveRegisters) take_registers_up_to<kConsumerRegisters>();
    join_kernel_chain();
    Consumer consumer{params, warp / 4 - 1};
    consumer.run();
  }
  // A block must outlive the other's arrivals on its barriers.
  if constexpr (kMulticast) cluster_sync();
}
