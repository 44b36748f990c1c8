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

KILN_DEVICE int padded(int rows, int multiple) { return rows + multiple - 1 & -multiple; }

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
    const u32 receiver = __reduce_or_sync(kAllLanes, quota.is_mine ? quota.index : 0);
    quotas.set(quota, quota.value - taken);
    left.set(expert, expert.value - taken);
    if (expert.is_mine) {
      plan.received[receiver * kHomeExperts + expert.index] = taken;
      plan.kept[first + expert.index] = expert.value - taken;
      atomicOr(&plan.workers[first + expert.index], 1u << receiver / kBitRanks);  // not waited for
    }
  }
}

// For one warp. The busiest of the experts that a rank receives get its slots; of equal ones, the
// last. Their rows are counted from the first slot's.
KILN_DEVICE void fill_slots(Plan& plan, const Params& params, int rank) {
  const int last_offer = (rank + 1) * kHomeExperts - 1;
  WarpList<kHomeExperts> backwards([&](int index) { return plan.received[last_offer - index]; });
#pragma unroll 1
  for (int slot = 0, row = 0; slot < params.slots; ++slot) {
    const Pick busiest = backwards.largest();
    if (busiest.value <= 0) break;
    backwards.set(busiest, 0);
    if (busiest.is_mine) {
      plan.is_copied[last_offer - busiest.index] = true;
      plan.received_rows[last_offer - busiest.index] = row;
      plan.slot_experts[rank * kHomeExperts + slot] = kHomeExperts - 1 - busiest.index;
    }
    row += padded(busiest.value, params.row_multiple);
  }
  __syncwarp();
}

// For one warp. Gives each group of a rank's buffer its first row.
KILN_DEVICE void lay_out_buffer(Plan& plan, const Params& params, int rank) {
  constexpr int kSteps = ceil_div(kHomeExperts, 32);
  const int giver = kRanks > 1 ? plan.givers[rank] : -1;
  if (giver >= 0) fill_slots(plan, params, rank);

  // Both an expert of the rank's own, and an offer.
  const auto index_at = [&](int step) { return rank * kHomeExperts + step * 32 + lane_index(); };
  const auto is_inside = [&](int step) { return step * 32 + lane_index() < kHomeExperts; };
  const auto own_rows = [&](int step) {
    return is_inside(step) ? padded(plan.kept[index_at(step)], params.row_multiple) : 0;
  };
  const auto remote_rows = [&](int step) {
    const bool is_remote = is_inside(step) && !plan.is_copied[index_at(step)];
    return is_remote ? padded(plan.received[index_at(step)], params.row_multiple) : 0;
  };
  int own_total = 0;
  int remote_total = 0;
#pragma unroll 4
  for (int step = 0; step < kSteps; ++step) {
    own_total += own_rows(step);
    remote_total += remote_rows(step);
  }
  own_total = __reduce_add_sync(kAllLanes, own_total);
  remote_total = __reduce_add_sync(kAllLanes, remote_total);

  int own_row = giver < rank ? remote_total : 0;
  int remote_row = giver < rank ? 0 : own_total;
#pragma unroll 4
  for (int step = 0; step < kSteps; ++step) {
    const int own = own_rows(step);
    const int remote = remote_rows(step);
    const int own_end = own_row + warp_inclusive_sum(own);
    const int remote_end = remote_total != 0 ? remote_row + warp_inclusive_sum(remote) : 0;
    if (is_inside(step)) {
      const int index = index_at(step);
      plan.kept_rows[index] = own_end - own;
      plan.received_rows[index] = plan.is_copied[index]
                                      ? plan.received_rows[index] + own_total + remote_total
                                      : remote_end - remote;
    }
    own_row += __reduce_add_sync(kAllLanes, own);
    remote_row += __reduce_add_sync(kAllLanes, remote);
  }
}

struct Destination {
  int rank;
  int row;
};

// An expert's pairs, numbered over all ranks, fill its workers in their order.
KILN_DEVICE Destination destination_of(const Plan& plan, u32 expert, int number) {
  const int home = expert / kHomeExperts;
  for (u32 workers = plan.workers[expert]; workers != 0; workers &= workers - 1) {
#pragma unroll
    for (int i = 0; i < kBitRanks; ++i) {
      const int rank = (__ffs(workers) - 1) * kBitRanks + i;
      if (rank != home && (rank >= kRanks || plan.givers[rank] != home)) continue;
      const int index = expert + (rank - home) * kHomeExperts;
      const int count = (rank == home ? plan.kept : plan.received)[index];
      if (number < count) {
        return {rank, (rank == home ? plan.kept_rows : plan.received_rows)[index] + number};
      }
      number -= count;
    }
  }
  return {-1, -1};
}
