// Makes the plan, and sends one tile of this rank's pairs to their rows. Planning is a chain of
// dependent picks, so repeating it in every block costs nothing and spares a launch.
#include "common/memory.cuh"
#include "placement/buffers.cuh"
#include "placement/destination.cuh"

struct Shared {
  Plan plan;
  // Each expert's pairs are numbered by rank, and then by position.
  int first_numbers[kCountColumns];  // of this tile's
  int end_numbers[kExperts];         // of this rank's
  int scratch[kWarps];
};
static_assert(sizeof(Shared) + 1024 <= kPlanBytes, "with the alignment of dynamic_shared");

using WarpCounts = unsigned short[kCountColumns];
static_assert(kSharedBytes == kWarps * sizeof(WarpCounts));

KILN_DEVICE u32 lanes_with_same(int expert) {
  u32 lanes = kAllLanes;
#pragma unroll
  for (int bit = 1; bit <= kNoExpert; bit *= 2) {
    const bool is_set = (expert & bit) != 0;
    const u32 set_lanes = __ballot_sync(kAllLanes, is_set);
    lanes &= is_set ? set_lanes : ~set_lanes;
  }
  return lanes;
}

// How many pairs of the tile have the same expert and come before each of this thread's. For the
// whole block, whose barriers it holds.
KILN_DEVICE void order_pairs(const Params& params, const int (&experts)[kThreadPairs],
                             int (&orders)[kThreadPairs]) {
  auto* const counts = reinterpret_cast<WarpCounts*>(dynamic_shared);
  const int warp = warp_index();
  const int busy_warps =
      min(ceil_div<int>(params.pairs - blockIdx.x * kTilePairs, kWarpPairs), kWarps);
  if (warp < busy_warps) {
    for (int chunk = lane_index(); chunk < kCountColumns / 8; chunk += 32) {
      reinterpret_cast<uint4*>(counts[warp])[chunk] = {};
    }
#pragma unroll
    for (int step = 0; step < kThreadPairs; ++step) {
      const u32 lanes = lanes_with_same(experts[step]);
      const int lanes_before = __popc(lanes & (1u << lane_index()) - 1);
      __syncwarp();
      orders[step] = counts[warp][experts[step]] + lanes_before;
      __syncwarp();
      if (lanes_before == 0) counts[warp][experts[step]] = orders[step] + __popc(lanes);
    }
  }
  __syncthreads();
  // Two experts at a time: neither sum carries.
  for_each_index<kCountColumns / 2>([&](int column, int) {
    u32 before = 0;
#pragma unroll 4
    for (int each = 0; each < busy_warps; ++each) {
      u32& both = reinterpret_cast<u32*>(counts[each])[column];
      const u32 own = both;
      both = before;
      before += own;
    }
  });
  __syncthreads();
  if (warp >= busy_warps) return;
#pragma unroll
  for (int step = 0; step < kThreadPairs; ++step) orders[step] += counts[warp][experts[step]];
}

// For all warps but the first. Adds each expert's pairs in earlier tiles to its first number.
KILN_DEVICE void skip_earlier_tiles(Shared& shared, const Params& params) {
  constexpr int kChunks = kCountColumns / 8;
  constexpr int kTeams = (kThreads - 32) / kChunks;
  static_assert(kTeams >= 1);
  const int team = (threadIdx.x - 32) / kChunks;
  const int chunk = (threadIdx.x - 32) % kChunks;
  if (team >= kTeams || team >= blockIdx.x) return;
  int sums[8] = {};
#pragma unroll 4
  for (int tile = team; tile < blockIdx.x; tile += kTeams) {
    const uint4 counts = reinterpret_cast<const uint4*>(params.tile_counts)[tile * kChunks + chunk];
    const u32 words[] = {counts.x, counts.y, counts.z, counts.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += words[i / 2] >> i % 2 * 16 & 0xffff;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) atomicAdd(&shared.first_numbers[chunk * 8 + i], sums[i]);
}

KILN_DEVICE int rows_of_group(const Plan& plan, const Params& params, int group) {
  const int first_offer = params.rank * kHomeExperts;
  if (group >= kExperts + params.slots) return 0;
  if (group >= kExperts) {
    const int place = plan.slot_experts[first_offer + group - kExperts];
    return place < 0 ? 0 : plan.received[first_offer + place];
  }
  const int home = group / kHomeExperts;
  if (home == params.rank) return plan.kept[group];
  const int offer = first_offer + group % kHomeExperts;
  return home == plan.givers[params.rank] && !plan.is_copied[offer] ? plan.received[offer] : 0;
}

KILN_DEVICE void write_groups(Shared& shared, const Params& params) {
  constexpr int kThreadGroups = ceil_div(kExperts + kHomeExperts + 1, kThreads);
  const Plan& plan = shared.plan;
  const int first = threadIdx.x * kThreadGroups;
  int rows[kThreadGroups];
  int total = 0;
#pragma unroll
  for (int i = 0; i < kThreadGroups; ++i) {
    rows[i] = rows_of_group(plan, params, first + i);
    total += padded(rows[i], params.row_multiple);
  }
  int start = block_prefix_sum(total, shared.scratch).before;
  const int groups = kExperts + params.slots;
#pragma unroll
  for (int i = 0; i < kThreadGroups; ++i) {
    if (first + i <= groups) params.row_starts[first + i] = start;
    if (first + i < groups && params.row_counts != nullptr) params.row_counts[first + i] = rows[i];
    start += padded(rows[i], params.row_multiple);
  }

  for_each_index<kExperts>([&](int index, int) {
    const int rank = index / kHomeExperts;
    const int slot = index % kHomeExperts;
    if (slot >= params.slots) return;
    const int place = plan.slot_experts[index];
    store_int32(params.copied_experts, rank, slot,
                place < 0 ? -1 : plan.givers[rank] * kHomeExperts + place);
  });
}

// Told of no count of blocks, ptxas would spill to make room for two on an SM.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    placement_place(const __grid_constant__ Params params) {
  __shared__ Shared shared;
  Plan& plan = shared.plan;
  clear_plan(plan);

  // Behind the counting kernel, the caller's tensors are old enough to be read at once.
  const bool follows_count = kSumApart || params.tiles > 1;
  if (!follows_count) join_kernel_chain();
  int experts[kThreadPairs];
  load_experts(params, experts);
  constexpr int kThreadExperts = ceil_div(kExperts, kThreads);
  int own_counts[kThreadExperts];
  ExpertSums sums[kThreadExperts];
  for_each_index<kExperts>([&](int expert, int step) {
    own_counts[step] = load_count(params, params.rank, expert);
    if constexpr (!kSumApart) sums[step] = sum_counts<1>(params, expert, 0);
  });
  int orders[kThreadPairs] = {};
  order_pairs(params, experts, orders);
  if (follows_count) join_kernel_chain();

  for_each_index<kExperts>([&](int expert, int step) {
    const ExpertSums pairs = kSumApart ? params.sums[expert] : sums[step];
    plan.kept[expert] = pairs.all;
    shared.first_numbers[expert] = pairs.earlier;
    shared.end_numbers[expert] = pairs.earlier + own_counts[step];
  });
  __syncthreads();

  const int warp = warp_index();
  if (warp == 0) {
    pair_ranks(plan);
  } else {
    skip_earlier_tiles(shared, params);
  }
  __syncthreads();
  if constexpr (kRanks > 1) {
#pragma unroll 1
    for (int rank = warp; rank < kRanks; rank += kWarps) fill_quotas(plan, rank);
    __syncthreads();
  }
  for_each_index<kExperts>([&](int expert, int) {
    const int dropped = drop_earlier_workers(plan, expert, shared.first_numbers[expert]);
    shared.first_numbers[expert] -= dropped;
    shared.end_numbers[expert] -= dropped;
  });
  lay_out_buffers(plan, params);
  __syncthreads();

#pragma unroll
  for (int step = 0; step < kThreadPairs; ++step) {
    const u32 pair = pair_at(step);
    if (pair >= params.pairs) break;
    const int expert = experts[step];
    const int number = shared.first_numbers[expert] + orders[step];
    const bool is_counted = expert != kNoExpert && number < shared.end_numbers[expert];
    const Destination to = is_counted ? destination_of(plan, expert, number) : Destination{-1, -1};
    store_int32(params.dest_ranks, pair / kTopK, pair % kTopK, to.rank);
    store_int32(params.dest_rows, pair / kTopK, pair % kTopK, to.row);
  }
  if (blockIdx.x == 0) write_groups(shared, params);
}
