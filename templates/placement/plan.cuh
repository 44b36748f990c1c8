// The plan, which every block makes for itself in shared memory.
//
// A rank receives from one giver at most, so what it receives is a count for each of that giver's
// experts. No address and no loop bound derives from a count, which may be anything.
#pragma once

#include "placement/pairs.cuh"
#include "placement/warp_list.cuh"

constexpr int kHomeExperts = kExperts / kRanks;
constexpr int kBitRanks = ceil_div(kRanks, 32);  // that share a bit of a mask

// An `offer` is rank * kHomeExperts + an expert's place among those of the rank's giver.
struct alignas(16) Plan {
  int kept[kExperts];  // the pairs that each expert's home computes; at first, all
  int kept_rows[kExperts];
  u32 workers[kExperts];   // a mask of the ranks that may compute each expert
  int received[kExperts];  // by offer, as the next two
  int received_rows[kExperts];
  bool is_copied[kExperts];
  short slot_experts[kExperts];  // [rank, slot]: a place among the giver's experts, or -1

  int quotas[kRanks];  // the pairs that each rank receives
  int givers[kRanks];  // -1 for none
  int givers_by_move[kRanks];
};

KILN_DEVICE void clear_plan(Plan& plan) {
  for_each_index<kExperts>([&](int index, int) {
    plan.workers[index] = 1u << index / kHomeExperts / kBitRanks;
    plan.received[index] = 0;
    plan.is_copied[index] = false;
    plan.slot_experts[index] = -1;
  });
  for_each_index<kRanks>([&](int rank, int) { plan.givers[rank] = -1; });
}

// For one warp. The fullest rank gives the emptiest all that it lacks, until none is over its
// share.
KILN_DEVICE void pair_ranks(Plan& plan) {
  WarpList<kRanks> surpluses([&](int rank) {
    int load = 0;
#pragma unroll 32
    for (int place = 0; place < kHomeExperts; ++place)
      load += plan.kept[rank * kHomeExperts + place];
    return load;
  });
  u32 total = 0;
#pragma unroll
  for (const int load : surpluses.values) total += load;
  total = __reduce_add_sync(kAllLanes, total);
#pragma unroll
  for (int entry = 0; entry < surpluses.kLaneEntries; ++entry) {
    const int rank = surpluses.index_of(entry);
    if (rank < kRanks) surpluses.values[entry] -= total / kRanks + (rank < total % kRanks ? 1 : 0);
  }

  // Until the loop ends, `givers` holds moves, so that no lane waits for another's index.
#pragma unroll 1
  for (int move = 0; move < kRanks - 1; ++move) {
    const Pick giver = surpluses.largest();
    const Pick receiver = surpluses.least();
    if (giver.value <= 0 || receiver.value >= 0) break;
    surpluses.set(giver, giver.value + receiver.value);
    surpluses.set(receiver, 0);
    if (giver.is_mine) plan.givers_by_move[move] = giver.index;
    if (receiver.is_mine) {
      plan.givers[receiver.index] = move;
      plan.quotas[receiver.index] = -receiver.value;
    }
  }
  __syncwarp();
#pragma unroll
  for (int first = 0; first < kRanks; first += 32) {
    const int rank = first + lane_index();
    if (rank >= kRanks || plan.givers[rank] < 0) continue;
    plan.givers[rank] = plan.givers_by_move[plan.givers[rank]];
  }
}

// For one warp. The giver fills its largest open quota from the expert with the most pairs left.
KILN_DEVICE void fill_quotas(Plan& plan, int giver) {
  WarpList<kRanks> quotas(
      [&](int rank) { return plan.givers[rank] == giver ? plan.quotas[rank] : 0; });
  if (quotas.largest().value == 0) return;

  const int first = giver * kHomeExperts;
  WarpList<kHomeExperts> left([&](int place) { return plan.kept[first + place]; });
  // Each step brings a quota or an expert to zero.
  while (true) {
    const Pick quota = quotas.largest();
    const Pick expert = left.largest();
    const int taken = min(quota.value, expert.value);
    if (taken <= 0) break;
    const u32 receiver = quotas.index_in_every_lane(quota);
    quotas.set(quota, quota.value - taken);
    left.set(expert, expert.value - taken);
    if (expert.is_mine) {
      plan.received[receiver * kHomeExperts + expert.index] = taken;
      plan.kept[first + expert.index] = expert.value - taken;
      atomicOr(&plan.workers[first + expert.index], 1u << receiver / kBitRanks);
    }
  }
}
