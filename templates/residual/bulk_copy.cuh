// Copies between global and shared memory that pass by L1. Kernels leave L1 only 28 KB, which
// bounds their ordinary loads in flight.
#pragma once

#include "common/tma.cuh"

// Whole 16-byte chunks, which `full` counts.
KILN_DEVICE void copy_bytes(u32 address, const void* source, u32 bytes, Barrier full,
                            u64 policy = kEvictNormal) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(address),
      "l"(source), "r"(bytes), "r"(full.address), "l"(policy)
      : "memory");
}

// Returns once the shared memory has been read.
KILN_DEVICE void store_bytes(void* target, u32 address, u32 bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;\n"
      "cp.async.bulk.wait_group.read 0;" ::"l"(target),
      "r"(address), "r"(bytes)
      : "memory");
}
