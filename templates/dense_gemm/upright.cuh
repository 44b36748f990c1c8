// The GEMM of wgmma.cuh, with the warpgroups dividing a tile's tokens instead of its weights.
#pragma once

#include "dense_gemm/block.cuh"
#include "dense_gemm/upright_store.cuh"

static_assert(kUpright && !kSpreadsPieces);

struct UprightConsumer {
  const WgmmaParams& params;
  const int warpgroup;  // among the consumers
  UprightProducts products{warpgroup};

  KILN_DEVICE void run() {
    const Turns turns{warpgroup};
    turns.open();
    for (Walk walk{params}; !walk.done();) finish_tile(walk.next());
    turns.close();
  }

 private:
  KILN_DEVICE void finish_tile(const Tile& tile) {
    if constexpr (kPieces == 1) {
      products.multiply_piece();
      store_upright(products.sums, params, tile, warpgroup);
    } else {
      UprightSums totals = {};
#pragma unroll 1
      for (int piece = 0; piece < kPieces; ++piece) {
        products.multiply_piece();
#pragma unroll
        for (int i = 0; i < kTokenSlabs * kSlabSums; ++i) {
          totals[i / kSlabSums][i % kSlabSums] += products.sums[i / kSlabSums][i % kSlabSums];
        }
      }
      store_upright(totals, params, tile, warpgroup);
    }
  }
};
