// A block of the dense wgmma GEMM: a warpgroup of producers, then the consumers.
#pragma once

#include "dense_gemm/exchange.cuh"
#include "dense_gemm/load.cuh"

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

template <typename Consumer>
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
