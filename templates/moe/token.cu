// Either half of the layer for a few tokens: gate/up, or (kIsDown) down and the sum over slots.
//
// A block serves one token, which it routes for itself, and a run of slabs. For gate/up these count
// through the token's slots; for down, each is a slab of outputs that is summed over all of them.
// The work is cut into items, one step of one slot's slab each, which the warps take in turn. A
// warp streams its items through a ring of its own, so the loop has no barrier.
//
// Down starts while gate/up still runs, and fills its rings before it waits.
#include "moe/route.cuh"
#include "moe/token_input.cuh"
#include "moe/token_params.h"

constexpr u32 kWarps = kThreads / 32;
static_assert(kMostSlabs * kSlabRows <= kThreads);

// Shared memory: the rings, the input rows, each warp's sums, and the slots.
using Input = InputRows<kIsDown ? kSlots : 1>;
constexpr int kInputOffset = kWarps * kStages * kSlabStepBytes;
constexpr int kSumsOffset = kInputOffset + Input::kBytes;
constexpr int kWarpSums = kMostSlabs * kSlabRows;

struct Tables {
  float sums[kWarps][kWarpSums];
  Choice slots[32];  // those that are not skipped, in order
  int slot_count;
};
static_assert(kSumsOffset + sizeof(Tables) <= kSharedBytes);

KILN_DEVICE Input input_rows() { return {shared_address(dynamic_shared) + kInputOffset}; }

KILN_DEVICE Tables& tables() { return *reinterpret_cast<Tables*>(dynamic_shared + kSumsOffset); }

KILN_DEVICE u32 over_blocks(const TokenParams& params, u32 count) {
  return count * params.blocks_reciprocal >> kReciprocalBits;
}

KILN_DEVICE void list_slots(const RouteParams& params, int token) {
  const Choice choice = route_token(params, token);
  const u32 live = __ballot_sync(kAllLanes, choice.expert >= 0);
  if (choice.expert >= 0) tables().slots[__popc(live & ((1u << lane_index()) - 1))] = choice;
  if (lane_index() == 0) tables().slot_count = __popc(live);
}

struct Item {
  int slot;
  int slab;      // of the expert
  int own_slab;  // of the block
  int step;
};

struct Share {
  const TokenParams& params;
  int slots;
  int first_slab;
  int slabs;
  int items;
  float slabs_reciprocal;

  KILN_DEVICE Share(const TokenParams& params, int block)
      : params(params), slots(tables().slot_count) {
    const int total = kIsDown ? kSlabs : slots * kSlabs;
    const int each = over_blocks(params, total + params.blocks_per_token - 1);
    first_slab = block * each;
    slabs = clamp(total - first_slab, 0, each);
    items = slabs * kSteps * (kIsDown ? slots : 1);
    slabs_reciprocal = fast_reciprocal(slabs);
  }

  KILN_DEVICE Item item(u32 index) const {
    const int run = index / kSteps;
    const int step = index % kSteps;
    if constexpr (kIsDown) {
      const int slot = (run + 0.5f) * slabs_reciprocal;
      return {slot, first_slab + run - slot * slabs, run - slot * slabs, step};
    }
    const u32 slab = first_slab + run;
    return {int(slab / kSlabs), int(slab % kSlabs), run, step};
  }

  KILN_DEVICE Slab source(int slot, int slab) const {
    return {params.weights, tables().slots[slot].expert, slab};
  }

  // Commits a group whether or not the item exists.
  KILN_DEVICE void copy(int index, u32 stage) const {
    if (index < items) {
      const Item at = item(index);
      const Slab slab = source(at.slot, at.slab);
      slab.copy<true>(stage, at.step);
      if (kHasRowScales && lane_index() < kSlabRows) {
        copy_word_async(stage + kRowScalesOffset + lane_index() * 4, slab.row_scale(lane_index()),
                        true);
      }
    }
    commit_copies();
  }

  KILN_DEVICE void multiply(int index, u32 stage, float* warp_sums) const {
    const Item at = item(index);
    const u32 first_unit = (kIsDown ? at.slot * Input::kRowUnits : 0) + at.step * kStepUnits;
    const int row = lane_index() / 4 + lane_index() % 2 * 8;
    float sum = input_rows().product(stage, first_unit);
    if constexpr (kHasRowScales) sum *= shared_at<float>(stage + kRowScalesOffset + row * 4);
    if constexpr (kWeighsRows) sum *= tables().slots[at.slot].weight;
    if (lane_index() % 4 < 2) warp_sums[at.own_slab * kSlabRows + row] += sum;
  }

  // In the end, a thread owns one row of one of the block's slabs.
  KILN_DEVICE bool owns_row() const { return threadIdx.x / kSlabRows < slabs; }
  KILN_DEVICE Item own_item() const { return item(threadIdx.x / kSlabRows * kSteps); }

  KILN_DEVICE float own_bias() const {
    if (!kBias || !owns_row()) return 0.0f;
    const Item at = own_item();
    const auto bias = [&](int slot) {
      const Slab slab = source(slot, at.slab);
      return bias_of(params.epilogue, slab.expert, slab.source_row(threadIdx.x % kSlabRows));
    };
    if constexpr (!kIsDown) return bias(at.slot);
    float total = 0.0f;
    for (int slot = 0; slot < slots; ++slot) {
      total = fmaf(bias(slot), kWeighsRows ? tables().slots[slot].weight : 1.0f, total);
    }
    return total;
  }

  KILN_DEVICE void store(Element* output, float bias) const {
    float sum = bias;
    if (owns_row()) {
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += tables().sums[warp][threadIdx.x];
    }
    const float up = kGated ? __shfl_down_sync(kAllLanes, sum, 8) : 0.0f;
    const Item at = own_item();
    const int row = threadIdx.x % kSlabRows;
    const int column = at.slab * kSlabOutputs + row;
    if (owns_row() && row < kSlabOutputs && column < kOutputs) {
      output[at.slot * kOutputs + column] = pack(activate(params.epilogue, sum, up), 0.0f);
    }
  }
};

// Both kernels must fit on an SM together.
extern "C" __global__ void __maxnreg__(kRegisters)
    moe_token(const __grid_constant__ TokenParams params) {
  const int token = over_blocks(params, blockIdx.x);
  const int warp = warp_index();
  const Element* input = params.input + token * params.input_stride;
  float* warp_sums = tables().sums[warp];

  // For down, the routing's inputs and the weights are older than the kernel ahead.
  if constexpr (!kIsDown) wait_for_previous_kernel();
  if (warp == 0) {
    list_slots(params.route, params.first_token + token);
  } else if constexpr (!kIsDown) {
    input_rows().stage<kThreads - 32>(input, 1, threadIdx.x - 32);
  }
#pragma unroll
  for (int first = 0; first < kWarpSums; first += 32) {
    if (first + lane_index() < kWarpSums) warp_sums[first + lane_index()] = 0.0f;
  }
  __syncthreads();

  const Share share(params, blockIdx.x - token * params.blocks_per_token);
  if (share.slabs == 0) return;
  const u32 ring = shared_address(dynamic_shared) + warp * kStages * kSlabStepBytes;
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) {
    share.copy(warp + stage * kWarps, ring + stage * kSlabStepBytes);
  }
  const float bias = share.own_bias();

  if constexpr (kIsDown) {
    join_kernel_chain();
    input_rows().stage<kThreads>(input, share.slots, threadIdx.x);
    __syncthreads();
  }
  // Down starts so as to take over the memory bus as gate/up leaves it.
  const int release_item = share.items - kLeadItems;
  if (!kIsDown && release_item <= 0) let_next_kernel_start();

  int stage = 0;
#pragma unroll 1
  for (int index = warp; index < share.items; index += kWarps) {
    const u32 address = ring + stage * kSlabStepBytes;
    wait_for_copies<kStages - 1>();
    __syncwarp();
    share.multiply(index, address, warp_sums);
    __syncwarp();
    share.copy(index + kStages * kWarps, address);
    if (!kIsDown && index >= release_item) let_next_kernel_start();
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }
  __syncthreads();
  share.store(params.output + token * params.output_stride, bias);
}
