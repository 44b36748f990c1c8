// mbarriers, and the ring of stages that producers and consumers pass through them.
#pragma once

#include "common/memory.cuh"
#include "common/threads.cuh"

struct Barrier {
  u32 address;

  KILN_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  KILN_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory");
  }

  KILN_DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's cp.async copies so far have landed.
  KILN_DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }

  // Returns once the phase of this parity has ended. On a fresh barrier, parity 1 has.
  KILN_DEVICE void wait(u32 parity) const {
    asm volatile(
        "{\n"
        ".reg .pred ended;\n"
        "retry:\n"
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;\n"
#else
        "mbarrier.test_wait.parity.shared.b64 ended, [%0], %1;\n"
        "@!ended nanosleep.u32 20;\n"
#endif
        "@!ended bra retry;\n"
        "}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Where dynamic shared memory starts in a kernel without clusters or static shared memory. As a
// constant it turns addresses and wgmma descriptors into immediates, which saves scarce registers.
constexpr u32 kSharedBase = 1024;

KILN_DEVICE void trap_unless_shared_base_holds() {
  if (shared_address(dynamic_shared) != kSharedBase) __trap();
}

// Makes one thread's Barrier::init calls visible to the block and to TMA.
KILN_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
}

// One party's place in a ring. Each stage has a `full` barrier, on which producers arrive, and an
// `empty` one, on which one lane of each consuming warp does.
template <int kDepth>
struct Ring {
  static constexpr int kBarrierBytes = 16 * kDepth;

  u32 barriers;
  int stage = 0;
  u32 parity = 0;

  KILN_DEVICE Barrier full() const { return {barriers + 16 * stage}; }
  KILN_DEVICE Barrier empty() const { return {barriers + 16 * stage + 8}; }

  KILN_DEVICE void init(int producer_arrivals, int consumer_warps) const {
    for (Ring each{barriers}; each.parity == 0; each.advance()) {
      each.full().init(producer_arrivals);
      each.empty().init(consumer_warps);
    }
  }

  KILN_DEVICE void wait_until_empty() const { empty().wait(parity ^ 1); }
  KILN_DEVICE void wait_until_full() const { full().wait(parity); }

  KILN_DEVICE void advance() {
    if (++stage == kDepth) {
      stage = 0;
      parity ^= 1;
    }
  }

  // The whole warp must have finished reading the stage.
  KILN_DEVICE void release() {
    if (lane_index() == 0) empty().arrive();
    advance();
  }
};
