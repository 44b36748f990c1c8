// Merges the units that the shares cut among several blocks, inside the decode kernel: a second
// launch would cost 2 us.
//
// A block fills its slots with kUnwritten as it starts, and meets the others while its first keys
// are on their way. Mergers then poll the rows themselves, so no round trip to a counter follows
// the last key. The order of the sums is fixed.
#pragma once

#include "attention/decode_meeting.cuh"
#include "attention/decode_schedule.cuh"
#include "common/memory.cuh"

// A NaN that no arithmetic makes.
constexpr u32 kUnwritten = 0xffffffff;
// Parts that a thread loads at once.
constexpr int kMergeBatch = 8;

// Block b owns slot 2b for the piece that opens its share, and slot 2b + 1 for a later one that its
// share's end cuts. A unit's next part is with the same member of the next team.
struct Cut {
  int parts;  // 1: the slot is unused
  int first_slot;
  Unit unit;

  KILN_DEVICE int slot_of(int part) const {
    return part == 0 ? first_slot : 2 * (first_slot / 2 + part * kTeamBlocks);
  }

  // So many lanes, as a power of two, share the parts of a column of four dimensions.
  KILN_DEVICE int lanes_log2() const { return min(5, 32 - __clz((parts - 1) / kMergeBatch)); }
  KILN_DEVICE int columns() const { return kBlockHeads * unit.rows * kQuadsPerRow; }
  // A round gives each thread of a block one batch.
  KILN_DEVICE int rounds() const { return ceil_div<u32>(columns() << lanes_log2(), kThreads); }
  KILN_DEVICE int mergers() const { return min(min(rounds(), parts), kMostMergers); }
};

struct MergeScratch {
  Cut cuts[2];
  u32 duties[2];
};

// `head` counts from the unit's first KV head, and `row` from its first row.
KILN_DEVICE float* partial_row(float* partials, int slot, int head, int row) {
  return partials + ((slot * kBlockHeads + head) * kRows + row) * kPartialRowFloats;
}

// Other blocks may be reading the target.
KILN_DEVICE void store_polled(float4* target, float4 value) {
  asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(value.x),
               "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}

KILN_DEVICE void publish_part(float* row, int quad, const Partial& part) {
  float4* quads = reinterpret_cast<float4*>(row);
  store_polled(quads + quad, part.sum);
  if (quad >= kPartialExtraFloats / 4) return;
  store_polled(quads + kQuadsPerRow + quad, {part.softmax.maximum, part.softmax.denominator});
}

// Leaves `part` as it is unless `wanted`.
KILN_DEVICE void poll_part(Partial& part, float* row, int quad, bool wanted) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.b32 wanted, %8, 0;\n"
      "@wanted ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%6];\n"
      "@wanted ld.relaxed.gpu.global.v2.f32 {%4, %5}, [%7];\n"
      "}"
      : "+f"(part.sum.x), "+f"(part.sum.y), "+f"(part.sum.z), "+f"(part.sum.w),
        "+f"(part.softmax.maximum), "+f"(part.softmax.denominator)
      : "l"(row + 4 * quad), "l"(row + kValueDim), "r"(int{wanted})
      : "memory");
}

KILN_DEVICE bool is_unwritten(const Partial& part) {
  const auto larger = [](float a, float b) { return max(__float_as_uint(a), __float_as_uint(b)); };
  return max(max(larger(part.sum.x, part.sum.y), larger(part.sum.z, part.sum.w)),
             larger(part.softmax.maximum, part.softmax.denominator)) == kUnwritten;
}

// Side 0 is the share's first unit, and side 1 its last if that is another.
KILN_DEVICE Cut describe_cut(const Share& share, const ScheduleScratch& schedule, int side) {
  const Cursor cursor = schedule.ends[side].cursor();
  const u32 unit_begin = share.begin + side * (share.steps - 1) - cursor.step;
  const u32 first_team = unit_begin / share.size;
  const u32 last_team = (unit_begin + cursor.unit_steps - 1) / share.size;
  const u32 first_block = first_team * kTeamBlocks + team_member();
  return {side == 1 && unit_begin <= share.begin ? 1 : int(last_team - first_team + 1),
          int(2 * first_block + (unit_begin != first_team * share.size)), cursor.unit()};
}

// A block's part in the meetings over its two cuts. For one warp, whose first two lanes take a side
// each.
struct Attendance {
  Meeting meeting{nullptr, 1};
  int mergers;
  u64 ticket;
  u64 peeked;

  // The fence would wait for any keys in flight, so this comes first, before the cuts are known.
  static KILN_DEVICE void blank_slots(const DecodeParams& params) {
    constexpr int kChunks = 2 * kBlockHeads * kRows * kPartialRowFloats / 4;
    uint4* chunks = reinterpret_cast<uint4*>(partial_row(params.partials, 2 * blockIdx.x, 0, 0));
#pragma unroll 4
    for (int chunk = lane_index(); chunk < kChunks; chunk += 32) {
      chunks[chunk] = {kUnwritten, kUnwritten, kUnwritten, kUnwritten};
    }
    if (lane_index() == 0) prefetch_to_l2(params.meetings + 2 * blockIdx.x);
    __syncwarp();
    release_fence();
  }

  KILN_DEVICE void arrive(const DecodeParams& params, const Share& share,
                          const ScheduleScratch& schedule, MergeScratch& scratch) {
    if (lane_index() >= 2) return;
    const Cut cut = describe_cut(share, schedule, lane_index());
    scratch.cuts[lane_index()] = cut;
    meeting = {params.meetings + cut.first_slot, cut.parts};
    mergers = cut.mergers();
    if (meeting.parties > 1) ticket = meeting.arrive();
  }

  KILN_DEVICE void peek() {
    if (meeting.parties > 1) peeked = meeting.peek();
  }

  KILN_DEVICE void take_duties(MergeScratch& scratch) const {
    if (lane_index() >= 2) return;
    scratch.duties[lane_index()] =
        meeting.parties > 1 ? meeting.duties(ticket, peeked, mergers) : 0;
  }
};

template <int kBatch>
KILN_DEVICE void merge_round(const DecodeParams& params, const Cut& cut, int round) {
  const int lanes_log2 = cut.lanes_log2();
  const int warp_columns = 32 >> lanes_log2;
  const int column =
      (round * kWarps + threadIdx.x / 32) * warp_columns + (lane_index() & (warp_columns - 1));
  const int first_part = lane_index() >> (5 - lanes_log2);
  const int quad = u32(column) % kQuadsPerRow;
  const int head = u32(column) / kQuadsPerRow % kBlockHeads;
  const int row = u32(column) / kQuadsPerRow / kBlockHeads;
  const int parts = column < cut.columns() ? cut.parts : 0;

  Partial merged;
#pragma unroll 1
  for (int first = first_part; first < parts; first += kBatch << lanes_log2) {
    Partial loaded[kBatch];
    for (bool missing = true; missing;) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int part = first + (i << lanes_log2);
        poll_part(loaded[i], partial_row(params.partials, cut.slot_of(part), head, row), quad,
                  part < parts);
      }
      missing = false;
#pragma unroll
      for (const Partial& each : loaded) missing |= is_unwritten(each);
    }
    merged.absorb(Partial::of_all(loaded));
  }
#pragma unroll 1
  for (int distance = warp_columns; distance < 32; distance *= 2) {
    merged.absorb(merged.of_lane_xor(distance));
  }
  if (first_part == 0 && parts > 0) {
    merged.write_output(params.output, cut.unit.place(head, row), quad);
  }
}

// For the whole block, after a barrier that follows Attendance::take_duties.
KILN_DEVICE void merge_cuts(const DecodeParams& params, const MergeScratch& scratch) {
  static_assert(kMostMergers <= 16);
#pragma unroll 1
  for (u32 duties = scratch.duties[0] | scratch.duties[1] << 16; duties != 0;
       duties &= duties - 1) {
    const u32 duty = __ffs(duties) - 1;
    const Cut cut = scratch.cuts[duty / 16];
#pragma unroll 1
    for (int round = duty % 16; round < cut.rounds(); round += cut.mergers()) {
      if (cut.parts == 2) {
        merge_round<2>(params, cut, round);
      } else {
        merge_round<kMergeBatch>(params, cut, round);
      }
    }
  }
}
