// Deals a batch's decode work evenly to the blocks, from the lengths on the device.
//
// A request's rows under one KV head are its (token, query head) pairs, heads running fastest. A
// unit is kRows of them under kBlockHeads KV heads; a step is kStepKeys of its keys. A team's
// blocks take the same steps under neighbouring heads, so that DRAM serves a page's rows together.
// All steps form one sequence, of which each team takes an equal share. Every block works this out
// for itself, which costs less than a planning launch.
#pragma once

#include "attention/live_keys.cuh"
#include "attention/partial.cuh"
#include "common/threads.cuh"

constexpr int kWarps = kThreads / 32;
constexpr int kWarpKeys = 16;
constexpr int kKeyWarps = kWarps / kBlockHeads;
constexpr int kStepKeys = kKeyWarps * kWarpKeys;
constexpr int kTeamHeads = kTeamBlocks * kBlockHeads;
constexpr int kHeadGroups = kKvHeads / kTeamHeads;
static_assert(kWarps % kBlockHeads == 0 && kKvHeads % kTeamHeads == 0);

// Each token has its own keys, so a unit holds one token, and its steps run through its blocks.
constexpr bool kSparse = kSparseBlock > 0;
constexpr int kUnitsPerToken = ceil_div(kGroup, kRows);

KILN_DEVICE u32 team_member() { return blockIdx.x % kTeamBlocks; }

// Neighbouring warps take neighbouring heads, which most caches keep side by side.
KILN_DEVICE int head_of_warp(int warp) { return warp % kBlockHeads; }
KILN_DEVICE int key_offset_of_warp(int warp) { return warp / kBlockHeads * kWarpKeys; }

struct Unit {
  int request;
  int q_begin;
  int first_row;
  int rows;
  int first_kv_head;

  KILN_DEVICE RowPlace place(int head, int row) const {
    const u32 in_request = first_row + row;
    return {request, int(q_begin + in_request / kGroup),
            int((first_kv_head + head) * kGroup + in_request % kGroup)};
  }
};

// A place in the sequence of steps.
struct Cursor {
  int request_index;
  Request request;
  int keys_begin;
  int units;
  int unit_steps;
  int unit_index;
  int step;
  // Under a mask expression, the steps from hole_step on lie hole_keys further.
  int hole_step;
  int hole_keys;

  KILN_DEVICE void open_request(const DecodeParams& params, int index) {
    request_index = index;
    request = load_request(params.batch, index);
    keys_begin = u32(first_visible_key(request.position(0))) / kWarpKeys * kWarpKeys;
    const u32 row_tiles =
        kSparse ? request.q_len * kUnitsPerToken : ceil_div<u32>(request.q_len * kGroup, kRows);
    units = request.q_len <= params.batch.decode_max_q ? row_tiles * kHeadGroups : 0;
    u32 keys = kSparse ? params.selected_count * kSparseBlock : request.kv_len - keys_begin;
    if (kMaskCode && units > 0) keys = skip_empty_keys(params.scoring);
    // A unit without keys still takes a step, which writes its zeros.
    unit_steps = max(1u, ceil_div<u32>(keys, kStepKeys));
    unit_index = 0;
    step = 0;
  }

  // There must be a next step.
  KILN_DEVICE void advance(const DecodeParams& params) {
    if (++step < unit_steps) return;
    step = 0;
    ++unit_index;
    while (unit_index == units) open_request(params, request_index + 1);
  }

  KILN_DEVICE u32 request_steps() const { return u32(units) * unit_steps; }
  KILN_DEVICE int first_key(int steps_ahead = 0) const {
    const int at = step + steps_ahead;
    return keys_begin + at * kStepKeys + (kMaskCode && at >= hole_step ? hole_keys : 0);
  }

  KILN_DEVICE Unit unit() const {
    const u32 row_tile = u32(unit_index) / kHeadGroups;
    const int token = row_tile / kUnitsPerToken;
    const int first_row =
        kSparse ? token * kGroup + row_tile % kUnitsPerToken * kRows : row_tile * kRows;
    const int rows_end = (kSparse ? token + 1 : request.q_len) * kGroup;
    return {request_index, request.q_begin, first_row, min(kRows, rows_end - first_row),
            int(u32(unit_index) % kHeadGroups * kTeamHeads + team_member() * kBlockHeads)};
  }

 private:
  // Returns how many keys the steps must then span.
  KILN_DEVICE int skip_empty_keys(const Scoring& scoring) {
    static_assert(LiveKeys::kGrain == kWarpKeys);
    const LiveKeys live(scoring, QueryBlock::of(request_index, request), keys_begin);
    keys_begin = live.begin;
    hole_step = ceil_div<u32>(live.hole_begin - live.begin, kStepKeys);
    hole_keys = max(0, live.hole_end - (live.begin + hole_step * kStepKeys));
    return max(0, live.end - live.begin - hole_keys);
  }
};

// A step of the sequence, as its request and its number within it.
struct Bookmark {
  Cursor opened;
  u32 offset;

  KILN_DEVICE Cursor cursor() const {
    Cursor at = opened;
    at.unit_index = offset / at.unit_steps;
    at.step = offset % at.unit_steps;
    return at;
  }
};

struct ScheduleScratch {
  u32 warp_steps[kWarps];
  Bookmark ends[2];  // the share's first and last steps
};

struct Share {
  u32 size;  // of every team's share but the last
  u32 begin;
  int steps;  // 0: this block has no work, and `start` means nothing
  Cursor start;
};

// block_prefix_sum, less the ten shuffles that integers can do without: all loads wait for this.
KILN_DEVICE PrefixSum<u32> count_steps(u32 own, u32* warp_steps) {
  warp_steps[threadIdx.x / 32] = __reduce_add_sync(kAllLanes, own);
  __syncthreads();
  PrefixSum<u32> steps{warp_inclusive_sum(own) - own, 0};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    steps.total += warp_steps[warp];
    if (warp < threadIdx.x / 32) steps.before += warp_steps[warp];
  }
  return steps;
}

KILN_DEVICE Share find_share(const DecodeParams& params, u32 teams, ScheduleScratch& scratch) {
  const int per_thread = ceil_div<u32>(params.batch.requests, kThreads);
  const int first = threadIdx.x * per_thread;
  const int last = min(first + per_thread, params.batch.requests);
  Cursor cursor{};
  u32 own_steps = 0;
#pragma unroll 1
  for (int index = last - 1; index >= first; --index) {
    cursor.open_request(params, index);
    own_steps += cursor.request_steps();
  }
  const PrefixSum<u32> steps = count_steps(own_steps, scratch.warp_steps);

  Share share;
  share.size = ceil_div(steps.total, teams);
  if constexpr (kSparse) {
    // Blocks that start their units together pass through ascending lists side by side, and find in
    // L2 the keys that others have read.
    const u32 unit_steps = max(1u, ceil_div<u32>(params.selected_count * kSparseBlock, kStepKeys));
    if (share.size >= 8 * unit_steps) share.size = ceil_div(share.size, unit_steps) * unit_steps;
  }
  share.begin = blockIdx.x / kTeamBlocks * share.size;
  share.steps = share.begin < steps.total ? min(share.size, steps.total - share.begin) : 0;

  const u32 ends[2] = {share.begin, share.begin + share.steps - 1};
  const u32 own_end = steps.before + own_steps;
#pragma unroll 1
  for (u32 passed = steps.before;; cursor.open_request(params, cursor.request_index + 1)) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const u32 offset = ends[side] - passed;
      if (offset < cursor.request_steps()) scratch.ends[side] = {cursor, offset};
    }
    passed += cursor.request_steps();
    if (passed == own_end) break;
  }
  __syncthreads();
  share.start = scratch.ends[0].cursor();
  return share;
}
