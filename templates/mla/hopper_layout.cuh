// The Hopper kernel's shared memory, and the barriers by which its warpgroups pass it round.
//
// A segment takes a stage for its queries, then one for each step. A stage is loaded (`full`), read
// by the scorers (`scored`), and read by the accumulators (`empty`), for whom the panel after the
// values holds the probabilities.
#pragma once

#include "common/cluster.cuh"
#include "common/wgmma.cuh"
#include "mla/gather.cuh"
#include "mla/rotation.cuh"
#include "mla/softmax.cuh"

constexpr int kGroupThreads = 128;
constexpr int kGroupWarps = 4;
constexpr int kAccumulatorWarps = 2 * kGroupWarps;
constexpr int kClusterBlocks = kMulticast ? 2 : 1;
static_assert(kRows == 64 && kKeys == 64 && kStages == 3 && kThreads == 3 * kGroupThreads);

// Loads run kStages ahead of the accumulators, and a segment takes two stages or more.
constexpr int kSegmentsAhead = 2;
// The accumulators may still be writing out the segment before the scorers' own.
constexpr int kSegmentSlots = kSegmentsAhead + 2;

// It is the rope panel, unless that is among the values.
constexpr int kProbabilityPanel = kValueDim / 64;
constexpr int kStageBytes = (kProbabilityPanel + 1) * kPanelBytes;

using Tile = PanelTile<kKeys>;
using StageRing = Ring<kStages>;

// The dimensions of Q for which the scorers have no registers.
struct SpareQueries {
  unsigned char rope[kPanelBytes];
  union {
    unsigned char last_latent[kRows * kMmaDepth * sizeof(Element)];  // of 512
    struct {                                                         // beside 448
      Angle angles[2][kAngles];      // from the scorers: of even and odd segments
      int positions[kGroupThreads];  // each scorer's, for which its registers have no room
    };
  };
};

struct Shared {
  unsigned char tiles[kStages][kStageBytes];
  union {
    ScheduleScratch scratch;  // at the start only
    SpareQueries queries;
  };
  RowSoftmax totals[kRows];
  Rescale rescale[kStages][kRows];
  u64 listed[kStages];  // sparse only: a bit for each key that is in the cache
  u64 stage_barriers[2 * kStages];
  u64 scored_barriers[kStages];
  u64 scheduled_barriers[kSegmentSlots];
  u64 written_barrier;
  Segment segments[kSegmentSlots];
  Schedule schedule;
};
static_assert(sizeof(Shared) <= kSharedBytes);

KILN_DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(dynamic_shared); }
KILN_DEVICE Tile tile_of(int stage) {
  return {shared_address(shared().tiles) + stage * kStageBytes};
}
KILN_DEVICE StageRing stage_ring() { return {shared_address(shared().stage_barriers)}; }

KILN_DEVICE int stage_before(const StageRing& stages) {
  return stages.stage == 0 ? kStages - 1 : stages.stage - 1;
}

KILN_DEVICE Barrier scored(int stage) {
  return {shared_address(shared().scored_barriers) + 8 * stage};
}

// Segments are numbered from 0 in each block.
KILN_DEVICE Segment& segment_at(u32 number) { return shared().segments[number % kSegmentSlots]; }

KILN_DEVICE Barrier scheduled(u32 number) {
  return {shared_address(shared().scheduled_barriers) + number % kSegmentSlots * 8};
}

// Ends a phase for each segment, once its result has been written.
KILN_DEVICE Barrier written() { return {shared_address(&shared().written_barrier)}; }

KILN_DEVICE void init_barriers() {
  stage_ring().init((32 + kSparse) * kAccumulatorWarps, kClusterBlocks * kAccumulatorWarps);
  for (int stage = 0; stage < kStages; ++stage) scored(stage).init(kGroupWarps);
  for (int slot = 0; slot < kSegmentSlots; ++slot) scheduled(slot).init(1);
  written().init(kAccumulatorWarps);
}

// Puts a value that all lanes hold into a uniform register. ptxas would drop a shuffle as useless,
// then build every wgmma descriptor in ordinary registers.
KILN_DEVICE u32 uniform(u32 value) { return __reduce_max_sync(kAllLanes, value); }

// Returns the segment's steps.
KILN_DEVICE int await_segment(u32 number) {
  scheduled(number).wait(number / kSegmentSlots % 2);
  return uniform(segment_at(number).steps);
}
