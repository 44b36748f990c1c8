// How the blocks that share a unit learn, as they start, which of them will merge it.
//
// The last few to arrive are its mergers, numbered back from the very last. A merger may wait for
// the others' rows only once it knows that all are running. One that cannot tell declines, and
// merger 0 does its work too.
//
// The word is trusted only under a tag, which the first arrival installs and the last one removes,
// so it may start as anything: other data passes for the tag once in 2^42.
#pragma once

#include "attention/params.h"
#include "common/numeric.cuh"

constexpr int kMostMergers = 12;

KILN_DEVICE void release_fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// The one-sided form does not wait for this thread's stores.
KILN_DEVICE void acquire_fence() {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ >= 13
  asm volatile("fence.acquire.gpu;" ::: "memory");
#else
  release_fence();
#endif
}

// For one thread of each block. `arrive` and `peek` return values that only `duties` needs, so
// their round trips hide behind the keys.
struct Meeting {
  u64* word;
  int parties;

  // Publishes what preceded this thread's release fence, and returns a ticket.
  KILN_DEVICE u64 arrive() const {
    // A past meeting leaves 0, which makes this the only round trip.
    atomicCAS(word, 0, kTag);
    return atomicAdd(word, 1);
  }

  KILN_DEVICE u64 peek() const { return *static_cast<volatile u64*>(word); }

  // Returns a bit for each merger whose work falls to this block.
  KILN_DEVICE u32 duties(u64 ticket, u64 peeked, int mergers) const {
    if (!is_tagged(ticket)) peeked = ticket = arrive_at_dirty_word(ticket + 1);
    const int merger = parties - 1 - count_of(ticket);
    u32 own = 0;
    if (merger == 0) {
      *static_cast<volatile u64*>(word) = 0;
      own = 1 | (ticket ^ kTag) >> kCountBits;
    } else if (merger < mergers && !declines(merger, peeked)) {
      own = 1 << merger;
    }
    acquire_fence();
    return own;
  }

 private:
  // From the low end: the count, a bit for each merger that declined, and the tag.
  static constexpr int kCountBits = 10;
  static constexpr u64 kTag = 0x7fa5c3e17f800000 | 1 << (kCountBits + kMostMergers);
  static_assert(kiln::attention::kMostDecodeBlocks < 1 << kCountBits);
  // Some microseconds, which is enough unless a block is still waiting for an SM.
  static constexpr int kPatientPolls = 8;

  static KILN_DEVICE bool is_tagged(u64 seen) {
    return (seen ^ kTag) >> (kCountBits + kMostMergers) == 0;
  }
  static KILN_DEVICE int count_of(u64 seen) { return seen % (1 << kCountBits); }

  KILN_DEVICE u64 arrive_at_dirty_word(u64 seen) const {
    while (!is_tagged(seen)) {
      const u64 found = atomicCAS(word, seen, kTag);
      seen = found == seen ? kTag : found;
    }
    return atomicAdd(word, 1);
  }

  KILN_DEVICE bool declines(int merger, u64 seen) const {
#pragma unroll 1
    for (int polls = 0; seen != 0 && count_of(seen) != parties; ++polls, seen = peek()) {
      const u64 declined = seen | u64{1} << (kCountBits + merger);
      if (polls >= kPatientPolls && atomicCAS(word, seen, declined) == seen) return true;
    }
    return false;
  }
};
