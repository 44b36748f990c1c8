// Blocks of a cluster: their barriers, and TMA loads that fill several of them at once.
#pragma once

#include "common/tma.cuh"

// For every thread of the cluster.
KILN_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// Arrives on the barrier at the same offset in the block of this rank.
KILN_DEVICE void arrive_in_block(Barrier barrier, u32 rank) {
  asm volatile(
      "{\n"
      ".reg .b32 remote;\n"
      "mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote];\n"
      "}" ::"r"(barrier.address),
      "r"(rank)
      : "memory");
}

// For a whole warp. The loads of all kBlocks blocks write the stage, so each block is told.
template <int kBlocks, int kStages>
KILN_DEVICE void release_stage(Ring<kStages>& stages) {
  if constexpr (kBlocks > 1) {
    if (lane_index() < kBlocks) arrive_in_block(stages.empty(), lane_index());
    stages.advance();
  } else {
    stages.release();
  }
}

// From this block's shared memory to that of another, whose barrier counts the bytes. `target` and
// `barrier` are given as if they were in this block.
KILN_DEVICE void copy_to_block(u32 rank, u32 target, u32 source, u32 bytes, Barrier barrier) {
  asm volatile(
      "{\n"
      ".reg .b32 target, barrier;\n"
      "mapa.shared::cluster.u32 target, %1, %0;\n"
      "mapa.shared::cluster.u32 barrier, %4, %0;\n"
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes "
      "[target], [%2], %3, [barrier];\n"
      "}" ::"r"(rank),
      "r"(target), "r"(source), "r"(bytes), "r"(barrier.address)
      : "memory");
}

// Writes and signals the same offsets in each block whose rank has a bit in `ranks`.
KILN_DEVICE void tma_multicast(unsigned short ranks, u32 address, const TensorMap& map,
                               Barrier barrier, u64 policy, int c0, int c1, int c2) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%4, %5, %6}], [%2], %7, %3;" ::"r"(address),
      "l"(&map), "r"(barrier.address), "l"(policy), "r"(c0), "r"(c1), "r"(c2), "h"(ranks)
      : "memory");
}
