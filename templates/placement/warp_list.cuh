// A short list in a warp's registers, from which a greedy loop picks.
#pragma once

#include "common/threads.cuh"

struct Pick {
  int value;
  bool is_mine;  // in one lane
  int index;     // of the list, in that lane
};

// A pick is a reduction and a vote.
template <int kCount>
struct WarpList {
  // Consecutive entries, so that the lowest lane with a value has its lowest index.
  static constexpr int kLaneEntries = ceil_div(kCount, 32);

  int values[kLaneEntries];

  static KILN_DEVICE int index_of(int entry) { return lane_index() * kLaneEntries + entry; }

  // Zeros follow the last entry.
  template <typename ValueOf>
  KILN_DEVICE explicit WarpList(ValueOf value_of) {
#pragma unroll
    for (int entry = 0; entry < kLaneEntries; ++entry) {
      values[entry] = index_of(entry) < kCount ? value_of(index_of(entry)) : 0;
    }
  }

  // Of equal values, both pick the first.
  KILN_DEVICE Pick largest() const { return pick<true>(); }
  KILN_DEVICE Pick least() const { return pick<false>(); }

  static KILN_DEVICE u32 index_in_every_lane(const Pick& pick) {
    return __reduce_or_sync(kAllLanes, pick.is_mine ? pick.index : 0);
  }

  KILN_DEVICE void set(const Pick& pick, int value) {
#pragma unroll
    for (int entry = 0; entry < kLaneEntries; ++entry) {
      const bool picked = kLaneEntries == 1 || pick.index == index_of(entry);
      values[entry] = pick.is_mine && picked ? value : values[entry];
    }
  }

 private:
  template <bool kLargest>
  KILN_DEVICE Pick pick() const {
    int own = values[0];
#pragma unroll
    for (int entry = 1; entry < kLaneEntries; ++entry) {
      own = kLargest ? max(own, values[entry]) : min(own, values[entry]);
    }
    const int best =
        kLargest ? __reduce_max_sync(kAllLanes, own) : __reduce_min_sync(kAllLanes, own);
    int index = index_of(kLaneEntries - 1);
#pragma unroll
    for (int entry = kLaneEntries - 2; entry >= 0; --entry) {
      index = values[entry] == own ? index_of(entry) : index;
    }
    const u32 lanes_to_here = (2u << lane_index()) - 1;
    const u32 holders = __ballot_sync(kAllLanes, own == best) & lanes_to_here;
    return {best, holders == 1u << lane_index(), index};
  }
};
