// out = activation(x W^T + bias) + residual, as a persistent GEMM on 16-bit or on FP8 operands.
#pragma once

#include "dense_gemm/block.cuh"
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
