// The plan, which every block makes for itself in shared memory.
//
// A rank receives from one giver at most, so what it receives is a count for each of that giver's
// experts. No address and no loop bound derives from a count, which may be anything.
#pragma once

#include "placement/pairs.cuh"
#include "placement/warp_list.cuh"

constexpr int kHomeExperts = kExperts / kRanks;
constexpr int kRankWords = ceil_div(kRanks, 32);

// An `offer` is rank * kHomeExperts + an expert's place among those of the rank's giver.
struct Plan {
  int kept[kExperts];  // the pairs that each expert's home computes; at first, all
  int kept_rows[kExperts];
  int received[kExperts];  // by offer, as the next two
  int received_rows[kExperts];
  bool is_copied[kExperts];
  short slot_experts[kExperts];  // [rank, slot]: a place among the giver's experts, or -1

  int loads[kRanks];
  int quotas[kRanks];  // the pairs that each rank receives
  int givers[kRanks];  // -1 for none
  int givers_by_move[kRanks];
  u32 workers[kRanks][kRankWords];  // a bit for each rank that computes this rank's experts
};

KILN_DEVICE int padded(int rows, int multiple) { return rows + multiple - 1 & -multiple; }

KILN_DEVICE void clear_plan(Plan& plan) {
  for_each_index<kExperts>([&](int offer, int) {
    plan.received[offer] = 0;
    plan.is_copied[offer] = false;
    plan.slot_experts[offer] = -1;
  });
  for_each_index<kRanks * kRankWords>([&](int index, int) {
    const int rank = index / kRankWords;
    const int word = index % kRankWords;
    plan.workers[rank][word] = word == rank / 32 ? 1u << rank % 32 : 0;
  });
  for_each_index<kRanks>([&](int rank, int) {
    plan.loads[rank] = plan.quotas[rank] = 0;
    plan.givers[rank] = -1;
  });
}

// For one warp. The fullest rank gives the emptiest all that it lacks, until none is over its
// share.
KILN_DEVICE void pair_ranks(Plan& plan) {
  WarpList<kRanks> loads([&](int rank) { return plan.loads[rank]; });
  u32 total = 0;
#pragma unroll
  for (const int load : loads.values) total += load;
  total = __reduce_add_sync(kAllLanes, total);
  WarpList<kRanks> surpluses([&](int rank) {
    return int(plan.loads[rank] - total / kRanks - (rank < total % kRanks ? 1 : 0));
  });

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
    const int giver = plan.givers[rank] = plan.givers_by_move[plan.givers[rank]];
    atomicOr(&plan.workers[giver][first / 32], 1u << lane_index());
  }
}

// For one warp. The giver fills its largest open quota from the expert with the most pairs left.
KILN_DEVICE void fill_quotas(Plan& plan, int giver) {
  int workers = 0;
#pragma unroll
  for (const u32 word : plan.workers[giver]) workers += __popc(word);
  if (workers == 1) return;

  int* const kept = &plan.kept[giver * kHomeExperts];
  WarpList<kRanks> quotas(
      [&](int rank) { return plan.givers[rank] == giver ? plan.quotas[rank] : 0; });
  WarpList<kHomeExperts> left([&](int expert) { return kept[expert]; });
  // Each step brings a quota or an expert to zero.
  while (true) {
    const Pick quota = quotas.largest();
    const Pick expert = left.largest();
    const int taken = min(quota.value, expert.value);
    if (taken <= 0) break;
    const int receiver = __reduce_or_sync(kAllLanes, quota.is_mine ? quota.index : 0);
    quotas.set(quota, quota.value - taken);
    left.set(expert, expert.value - taken);
    if (expert.is_mine) {
      plan.received[receiver * kHomeExperts + expert.index] = taken;
      kept[expert.index] = expert.value - taken;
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
#pragma unroll 1
  for (int word = 0; word < kRankWords; ++word) {
    for (u32 workers = plan.workers[home][word]; workers != 0; workers &= workers - 1) {
      const int rank = word * 32 + __ffs(workers) - 1;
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
