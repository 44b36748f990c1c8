// Which rank computes a pair, and in which row.
#pragma once

#include "placement/plan.cuh"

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

// Takes the workers whose pairs all come before `number` out of the expert's mask, and returns how
// many pairs they have. A tile's pairs of one expert seldom span more than two workers.
KILN_DEVICE int drop_earlier_workers(Plan& plan, u32 expert, int number) {
  const int home = expert / kHomeExperts;
  u32 workers = plan.workers[expert];
  int dropped = 0;
  for (; (workers & workers - 1) != 0; workers &= workers - 1) {
    int pairs = dropped;
#pragma unroll
    for (int i = 0; i < kBitRanks; ++i) {
      const int rank = (__ffs(workers) - 1) * kBitRanks + i;
      if (kRanks % kBitRanks != 0 && rank >= kRanks) continue;
      const int received = plan.received[expert + (rank - home) * kHomeExperts];
      pairs += rank == home ? plan.kept[expert] : plan.givers[rank] == home ? received : 0;
    }
    if (pairs > number) break;
    dropped = pairs;
  }
  plan.workers[expert] = workers;
  return dropped;
}
