// Reads weights through the host's weight_map(), which makes gate and up rows alternate in eights
// whatever their layout.
#pragma once

#include "common/cluster.cuh"
#include "gemm/activation.cuh"

KILN_DEVICE void tma_multicast(unsigned short ranks, u32 address, const TensorMap& map,
                               Barrier barrier, u64 policy, int c0, int c1, int c2, int c3,
                               int c4) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%4, %5, %6, %7, %8}], [%2], %9, %3;" ::"r"(
          address),
      "l"(&map), "r"(barrier.address), "l"(policy), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4),
      "h"(ranks)
      : "memory");
}

KILN_DEVICE void tma_prefetch(const TensorMap& map, int c0, int c1, int c2, int c3, int c4) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4)
               : "memory");
}

// One panel of one of the map's boxes.
struct WeightBox {
  const TensorMap& map;
  int expert;
  int output;
  int k;

  template <bool kToBothBlocks>
  KILN_DEVICE void load(u32 target, Barrier full) const {
    constexpr u64 kPolicy = kStreamWeights ? kEvictFirst : kEvictNormal;
    with_coordinates([&](auto... at) {
      if constexpr (kToBothBlocks) {
        tma_multicast(0b11, target, map, full, kPolicy, at...);
      } else {
        tma_load(target, map, full, kPolicy, at...);
      }
    });
  }

  KILN_DEVICE void prefetch() const {
    with_coordinates([&](auto... at) { tma_prefetch(map, at...); });
  }

 private:
  template <typename Use>
  KILN_DEVICE void with_coordinates(Use use) const {
    if constexpr (kGated) {
      use(k, 0, 0, output / 8, expert);
    } else {
      use(k, output, expert);
    }
  }
};
