// The layout of each rank's buffer: which experts get its slots, and where each group's rows start.
#pragma once

#include "placement/plan.cuh"

KILN_DEVICE int padded(int rows, int multiple) { return rows + multiple - 1 & -multiple; }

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

// As fill_slots, for one thread and one offer, whose slot is the number of busier offers.
KILN_DEVICE void claim_slot(Plan& plan, const Params& params, int offer) {
  const int first = offer / kHomeExperts * kHomeExperts;
  const int own = plan.received[offer];
  int slot = 0;
  int row = 0;
#pragma unroll 16
  for (int place = 0; place < kHomeExperts; ++place) {
    const int pairs = plan.received[first + place];
    const bool is_busier = pairs > own || (pairs == own && first + place > offer);
    slot += is_busier ? 1 : 0;
    row += is_busier ? padded(pairs, params.row_multiple) : 0;
  }
  if (own <= 0 || slot >= params.slots) return;
  plan.is_copied[offer] = true;
  plan.received_rows[offer] = row;
  plan.slot_experts[first + slot] = offer - first;
}

// As the rest of lay_out_buffer, for one thread. `index` is both an expert and an offer.
KILN_DEVICE void find_first_rows(Plan& plan, const Params& params, int index) {
  const int rank = index / kHomeExperts;
  int own_total = 0;
  int remote_total = 0;
  int own_row = 0;
  int remote_row = 0;
#pragma unroll 16
  for (int place = 0; place < kHomeExperts; ++place) {
    const int other = rank * kHomeExperts + place;
    if (other == index) {
      own_row = own_total;
      remote_row = remote_total;
    }
    const int received = padded(plan.received[other], params.row_multiple);
    own_total += padded(plan.kept[other], params.row_multiple);
    remote_total += plan.is_copied[other] ? 0 : received;
  }
  const bool remote_first = plan.givers[rank] < rank;
  plan.kept_rows[index] = own_row + (remote_first ? remote_total : 0);
  plan.received_rows[index] = plan.is_copied[index]
                                  ? plan.received_rows[index] + own_total + remote_total
                                  : remote_row + (remote_first ? 0 : own_total);
}

// For the whole block. Where ranks have few experts, a warp for each would leave most lanes idle.
KILN_DEVICE void lay_out_buffers(Plan& plan, const Params& params) {
  if constexpr (kThreadLayout) {
    for_each_index<kExperts>([&](int offer, int) { claim_slot(plan, params, offer); });
    __syncthreads();
    for_each_index<kExperts>([&](int index, int) { find_first_rows(plan, params, index); });
  } else {
#pragma unroll 1
    for (int rank = warp_index(); rank < kRanks; rank += kWarps) lay_out_buffer(plan, params, rank);
  }
}
