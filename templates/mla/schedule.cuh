// Deals a batch's work evenly to teams of blocks, from the lengths on the device.
//
// A unit is kRows query rows of one request for each block of a team; a step is kKeys of its keys.
// All units' steps form one sequence, of which each team takes an equal share. The team in whose
// share a unit begins leads it. Every block works this out for itself.
//
// With kPieceKeys, a unit's keys are cut at each multiple of that, whatever the shares. The leader
// folds its pieces as it goes; each of the others' goes to a pool, for the merge kernel to fold.
#pragma once

#include "common/memory.cuh"
#include "common/threads.cuh"
#include "mla/rotation.cuh"
#include "mla/softmax.cuh"

constexpr bool kSparse = kTopK > 0;
// A token's extra keys come first, padded so that no step has keys of both caches.
constexpr int kExtraKeys = ceil_div(kExtraTopK, kKeys) * kKeys;
constexpr u32 kPieceSteps = kInvariant ? kPieceKeys / kKeys : 1;
static_assert(kPieceKeys % kKeys == 0 && kPoolRows >= kRows);

// What a unit's queries and outputs cost.
constexpr int kUnitCostSteps = 2;

constexpr int kToOutput = -1;

// Whole teams in up to 2^27 blocks. A division's 30 dependent instructions would delay the loads.
KILN_DEVICE int teams_in(const Grid& grid, u32 blocks) {
  return u64{blocks} * grid.team_reciprocal >> 31;
}

// Each block has kRows partial rows for the unit that it leads. The pool follows those.
KILN_DEVICE int leading_partial(int block) { return block * kRows; }

// Steps that one block attends from a fresh state.
struct Segment {
  int steps;  // 0 marks the end of the block's work
  int first_key;
  int request;
  int kv_len;
  int keys_past_token;  // a causal query sees as many keys as this plus its token's index
  int first_row;
  int partial;     // where the result goes among the partial rows, or kToOutput
  short rows;      // 0 if the unit's rows end before this block's
  bool continues;  // the fold of the unit's earlier pieces is in the block's leading partial

  KILN_DEVICE int keys_end(int row) const {
    return kCausal ? keys_past_token + int(u32(first_row + row) / kHeads) : kv_len;
  }
};

struct Request {
  int index;
  int q_begin;
  int q_end;
  int kv_len;
  int units;

  static KILN_DEVICE Request load(const Params& params, int index) {
    const Batch& batch = params.batch;
    Request request{index, index, index + 1, kExtraKeys + kTopK};
    if constexpr (kTopKLens) {
      request.kv_len = kExtraKeys + clamp(batch.kv_lens[index], 0, kTopK);
    } else if constexpr (!kSparse) {
      request.q_begin = clamp(batch.q_starts[index], 0, batch.tokens);
      request.q_end = clamp(batch.q_starts[index + 1], request.q_begin, batch.tokens);
      request.kv_len = clamp(batch.kv_lens[index], 0, batch.kv_capacity);
    }
    const u32 blocks = ceil_div<u32>((request.q_end - request.q_begin) * kHeads, kRows);
    request.units = teams_in(params.grid, blocks + params.grid.team_blocks - 1);
    return request;
  }

  // A unit without keys still takes a step, which writes its zeros.
  static KILN_DEVICE int steps_for(int keys) { return ceil_div<u32>(max(keys, 1), kKeys); }

  // The room that each unit takes in the sequence, of which a causal mask may leave some idle.
  KILN_DEVICE int unit_cost() const { return steps_for(kv_len) + kUnitCostSteps; }
};

// A block's way through its team's share.
struct Schedule {
  bool whole_units;  // then the sequence counts units, not steps
  int share;         // of every team but the last
  int length;        // of this team's share
  int unit_begin;    // from the share's start: negative for a unit that another team leads
  Request request;
  int unit;
  int pieces_done;
  bool published;  // the records are final, and the merge kernel may read them

  // One thread of the block passes `record`, and so tells the merge kernel of the cuts.
  KILN_DEVICE Segment next(const Params& params, bool record) {
    while (unit_begin < length) {
      while (unit == request.units) {
        request = Request::load(params, request.index + 1);
        unit = 0;
      }
      const Segment segment = take_piece(params, record);
      if (segment.steps > 0) return segment;
    }
    return {};
  }

  // For the thread that records. The merge kernel may start once the block has no more to record,
  // and reads the records ahead of its wait.
  KILN_DEVICE void publish_if_done() {
    if (__CUDA_ARCH__ < 900 || published || unit_begin < length) return;
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
    let_next_kernel_start();
    published = true;
  }

 private:
  // The unit's next piece; of no steps if none of them is this team's.
  KILN_DEVICE Segment take_piece(const Params& params, bool record) {
    const Grid& grid = params.grid;
    const int team = teams_in(grid, blockIdx.x);
    const int member = blockIdx.x - team * grid.team_blocks;

    // Short and long units of a causal prompt alternate, which evens out the idle room.
    const int place = unit % 2 == 0 ? unit / 2 : request.units - 1 - unit / 2;
    const int unit_row = request.q_begin * kHeads + place * grid.team_blocks * kRows;
    const int unit_rows = min(grid.team_blocks * kRows, request.q_end * kHeads - unit_row);
    Segment segment{.request = request.index,
                    .kv_len = request.kv_len,
                    .keys_past_token = request.kv_len - request.q_end + 1,
                    .first_row = unit_row};
    const int steps = Request::steps_for(segment.keys_end(unit_rows - 1));
    segment.first_row += member * kRows;
    segment.rows = clamp(unit_rows - member * kRows, 0, kRows);

    const int rank = unit_begin < 0 ? ceil_div<u32>(-unit_begin, share) : 0;
    const int leader_steps = whole_units ? steps : min(steps, (1 - rank) * share - unit_begin);
    const int followers = steps > leader_steps ? ceil_div<u32>(steps - leader_steps, share) : 0;
    const int pooled_stride = min(unit_rows, kRows);

    int pieces = followers + 1;
    int leader_pieces = 1;
    int piece = rank;
    int end_piece = min(rank + 1, pieces);
    int first_step = max(0, -unit_begin);
    int end_step = rank == 0 ? leader_steps : min(steps, share - unit_begin);
    if constexpr (kInvariant) {
      // A piece goes to the team in whose share it begins, as far as the pool has room.
      pieces = ceil_div<u32>(steps, kPieceSteps);
      leader_pieces = max(int(ceil_div<u32>(leader_steps, kPieceSteps)),
                          pieces - followers * int(u32{kPoolRows} / pooled_stride));
      piece = pieces_done;
      if (rank > 0) piece += max(leader_pieces, int(ceil_div<u32>(first_step, kPieceSteps)));
      end_piece = rank == 0 ? leader_pieces : ceil_div<u32>(end_step, kPieceSteps);
      first_step = piece * kPieceSteps;
      end_step = min(steps, first_step + int{kPieceSteps});
    }

    // A unit has kPoolRows partial rows for each follower, from its leader's place in the pool on.
    const int leader = team - rank;
    const int leading = leading_partial(leader * grid.team_blocks + member);
    const int pooled = leading_partial(gridDim.x) + (member * grid.teams + leader) * kPoolRows;
    if (record && leader_pieces < pieces && rank <= followers) {
      params.records[2 * blockIdx.x + (rank == 0)] = {.parts = 1 + pieces - leader_pieces,
                                                      .teams = followers + 1,
                                                      .rank = rank,
                                                      .first_row = segment.first_row,
                                                      .rows = segment.rows,
                                                      .leading_partial = leading,
                                                      .pooled_partial = pooled,
                                                      .pooled_stride = pooled_stride};
    }

    segment.steps = piece < end_piece ? end_step - first_step : 0;
    segment.first_key = first_step * kKeys;
    segment.continues = rank == 0 && piece > 0;
    segment.partial = rank > 0             ? pooled + (piece - leader_pieces) * pooled_stride
                      : piece + 1 < pieces ? leading
                                           : kToOutput;

    ++pieces_done;
    if (!kInvariant || piece + 1 >= end_piece) {
      unit_begin += whole_units ? 1 : request.unit_cost();
      ++unit;
      pieces_done = 0;
    }
    return segment;
  }
};

struct WarpWork {
  u64 steps;
  u32 units;
  u32 longest;  // of the units' costs
};

struct ScheduleScratch {
  WarpWork warps[kThreads / 32];
};

// In two instructions, where shuffles would take ten in a chain. The sum must be under 2^58.
KILN_DEVICE u64 sum_of_lanes(u64 value) {
  constexpr int kLowBits = 26;
  const u32 low = __reduce_add_sync(kAllLanes, u32(value) % (1 << kLowBits));
  return low + (u64{__reduce_add_sync(kAllLanes, u32(value >> kLowBits))} << kLowBits);
}

// For the whole block, whose thread 0 must be the one that records. Both arguments are in shared
// memory.
KILN_DEVICE void start_schedule(const Params& params, Schedule& schedule,
                                ScheduleScratch& scratch) {
  if (threadIdx.x == 0) {
    params.records[2 * blockIdx.x] = params.records[2 * blockIdx.x + 1] = {};
    schedule.unit_begin = schedule.length = 0;
    schedule.published = false;
  }

  const int per_thread = ceil_div<u32>(params.batch.requests, kThreads);
  const int first = threadIdx.x * per_thread;
  Request request{};
  u64 own_steps = 0;
  u32 own_units = 0;
  u32 longest = 0;
#pragma unroll 1
  for (int index = min(first + per_thread, params.batch.requests) - 1; index >= first; --index) {
    request = Request::load(params, index);
    own_steps += u64(request.units) * request.unit_cost();
    own_units += request.units;
    if (request.units > 0) longest = max(longest, request.unit_cost());
  }
  const int warp = threadIdx.x / 32;
  const int lane = lane_index();
  const u64 steps_so_far = warp_inclusive_sum(own_steps);
  const u32 units_so_far = warp_inclusive_sum(own_units);
  longest = __reduce_max_sync(kAllLanes, longest);
  if (lane == 31) scratch.warps[warp] = {steps_so_far, units_so_far, longest};
  __syncthreads();
  const WarpWork other = lane < kThreads / 32 ? scratch.warps[lane] : WarpWork{};
  const PrefixSum<u64> steps = {
      sum_of_lanes(lane < warp ? other.steps : 0) + steps_so_far - own_steps,
      sum_of_lanes(other.steps)};
  const PrefixSum<u32> units = {
      __reduce_add_sync(kAllLanes, lane < warp ? other.units : 0) + units_so_far - own_units,
      __reduce_add_sync(kAllLanes, other.units)};
  longest = __reduce_max_sync(kAllLanes, other.longest);

  // Units of similar length stay whole if that loses less than cutting and merging would cost.
  const u32 teams = params.grid.teams;
  const u32 step_share = ceil_div<u64>(steps.total, teams);
  const u32 unit_share = ceil_div(units.total, teams);
  const bool whole = u64{unit_share} * longest <= step_share + params.grid.cut_steps;
  const u32 share = whole ? unit_share : step_share;
  const u64 begin = u64(teams_in(params.grid, blockIdx.x)) * share;
  const u64 total = whole ? units.total : steps.total;

  u64 offset = begin - (whole ? units.before : steps.before);
  if (offset < (whole ? own_units : own_steps)) {
    const auto cost = [&]() -> u64 { return whole ? 1 : request.unit_cost(); };
    while (offset >= request.units * cost()) {
      offset -= request.units * cost();
      request = Request::load(params, request.index + 1);
    }
    const u32 unit = offset < cost() ? 0 : offset / cost();
    schedule = {.whole_units = whole,
                .share = int(share),
                .length = int(min(u64{share}, total - begin)),
                .unit_begin = -int(offset - unit * cost()),
                .request = request,
                .unit = int(unit),
                .pieces_done = 0,
                .published = false};
  }
  __syncthreads();
}
