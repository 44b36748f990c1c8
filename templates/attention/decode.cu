// Attention for short or block-sparse queries, bound by the rate at which the KV cache streams in.
// It runs on sm_80 and later.
//
// Each warp takes 16 keys of one KV head per step, through a cp.async ring of its own that runs on
// across units, so warps meet only where a unit begins and ends.
#include "attention/decode_merge.cuh"
#include "attention/decode_prefetch.cuh"
#include "attention/decode_warp.cuh"

struct Scratch {
  ScheduleScratch schedule;
  MergeScratch merge;
};
static_assert(kScratchOffset + sizeof(Scratch) <= kSharedBytes);

constexpr int kWholeUnit = -1;
// The first warps read the lengths, so the last ones have time for errands.
constexpr int kMeetingWarp = kWarps - 1;
constexpr int kPrefetchWarp = kWarps > 1 ? kWarps - 2 : 0;

// Sums the warps' results, through the stage that they have just consumed, into the output or into
// a slot. The stage is free after the next barrier.
KILN_DEVICE void finish_unit(const DecodeParams& params, const WarpAttention& attention,
                             const Unit& unit, int stage, int slot) {
#pragma unroll 1
  for (int first_row = 0; first_row < unit.rows; first_row += 8) {
    if (first_row > 0) __syncthreads();
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      if (first_row == tile * 8) attention.spill_tile(tile, warp_stage(stage, attention.warp));
    }
    __syncthreads();
    const int columns = min(8, unit.rows - first_row) * kBlockHeads * kQuadsPerRow;
#pragma unroll 1
    for (int column = threadIdx.x; column < columns; column += kThreads) {
      const int quad = column % kQuadsPerRow;
      const int head = column / kQuadsPerRow % kBlockHeads;
      const int row = column / kQuadsPerRow / kBlockHeads;
      Partial of_warps[kKeyWarps];
#pragma unroll
      for (int i = 0; i < kKeyWarps; ++i) {
        of_warps[i] =
            Partial::load(warp_stage(stage, i * kBlockHeads + head).partial_row(row), quad);
      }
      const Partial merged = Partial::of_all(of_warps);
      if (slot == kWholeUnit) {
        merged.write_output(params.output, unit.place(head, first_row + row), quad);
      } else {
        publish_part(partial_row(params.partials, slot, head, first_row + row), quad, merged);
      }
    }
  }
}

KILN_DEVICE void attend_share(const DecodeParams& params, const Share& share, Scratch& scratch) {
  const int warp = warp_index();
  Loader loader(params, warp, share);
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) loader.load_step(stage);
  Attendance attendance;
  if (warp == kMeetingWarp) attendance.arrive(params, share, scratch.schedule, scratch.merge);

  Cursor cursor = share.start;
  int stage = 0;
  for (int done = 0; done < share.steps;) {
    const int steps = min(cursor.unit_steps - cursor.step, share.steps - done);
    const int slot = steps == cursor.unit_steps ? kWholeUnit : int(2 * blockIdx.x + (done > 0));
    WarpAttention attention(params, warp, cursor);
    wait_for_copies<kStages - 1>();
    __syncthreads();
    attention.read_queries(stage_queries(stage));
    __syncthreads();
    for (const int end = done + steps; done < end;) {
      wait_for_copies<kStages - 1>();
      __syncwarp();
      attention.attend(cursor, warp_stage(stage, warp));
      __syncwarp();
      if (++done == end) {
        if (done == share.steps) attendance.peek();
        finish_unit(params, attention, cursor.unit(), stage, slot);
        if (done == share.steps) break;
        __syncthreads();
      }
      loader.load_step(stage);
      stage = stage + 1 == kStages ? 0 : stage + 1;
      cursor.advance(params);
    }
  }
  if (warp == kMeetingWarp) attendance.take_duties(scratch.merge);
  __syncthreads();
  merge_cuts(params, scratch.merge);
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    attention_decode(const __grid_constant__ DecodeParams params) {
  // Behind the prefill kernel all inputs are ready, and the two write different rows: they overlap.
  const bool beside_prefill = params.plan != nullptr;
  if (!beside_prefill) join_kernel_chain();

  Scratch& scratch = *reinterpret_cast<Scratch*>(dynamic_shared + kScratchOffset);
  if (warp_index() == kPrefetchWarp && !beside_prefill) prefetch_inputs(params);
  if (warp_index() == kMeetingWarp) Attendance::blank_slots(params);
  const u32 blocks = beside_prefill ? params.plan->decode_sms * kBlocksPerSm : gridDim.x;
  const u32 teams = max(1u, min(blocks, gridDim.x) / kTeamBlocks);
  const Share share = find_share(params, teams, scratch.schedule);
  if (share.steps > 0) attend_share(params, share, scratch);

  // The next kernel's wait on this one must cover the prefill kernel too.
  if (beside_prefill && blockIdx.x == 0) wait_for_previous_kernel();
}
