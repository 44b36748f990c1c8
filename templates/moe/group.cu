// Routes the tokens and groups their slots by expert: a counting sort, with a block for each run of
// tokens. Counting and placing are two launches, or one when a single block has the whole batch.
//
// The order of an expert's rows varies between runs. No output bit depends on it.
#include "gemm/tile_list.cuh"
#include "moe/route.cuh"

struct TokenRange {
  int begin;
  int end;
};

template <typename Visit>
KILN_DEVICE void for_each_expert(Visit visit) {
#pragma unroll
  for (int first = 0; first < kStoredExperts; first += kThreads) {
    if (first + threadIdx.x < kStoredExperts) visit(first + threadIdx.x);
  }
}

// `choices` is indexed by slot.
KILN_DEVICE void count_slots(const GroupParams& params, TokenRange tokens, int* counts,
                             SlotChoice* choices) {
#pragma unroll 1
  for (int token = tokens.begin + warp_index(); token < tokens.end; token += kThreads / 32) {
    const Choice choice = route_token(params.route, params.first_token + token);
    const int rank = choice.expert >= 0 ? atomicAdd(&counts[choice.expert], 1) : 0;
    if (lane_index() < kSlots) {
      choices[token * kSlots + lane_index()] = {choice.expert, rank, choice.weight};
    }
  }
}

// Sums each expert's rows over all blocks, and over the blocks before this one.
KILN_DEVICE void sum_block_counts(const int* block_counts, int* counts, int* earlier) {
  constexpr int kThreadsPerExpert = kThreads > kStoredExperts ? kThreads / kStoredExperts : 1;
#pragma unroll 1
  for (int i = threadIdx.x; i < kStoredExperts * kThreadsPerExpert; i += kThreads) {
    const int expert = i % kStoredExperts;
    int all = 0;
    int before = 0;
#pragma unroll 8
    for (int block = i / kStoredExperts; block < gridDim.x; block += kThreadsPerExpert) {
      const int count = block_counts[block * kStoredExperts + expert];
      all += count;
      before += block < blockIdx.x ? count : 0;
    }
    atomicAdd(&counts[expert], all);
    atomicAdd(&earlier[expert], before);
  }
}

// A slot's weight goes to the gate/up projection or to the combine, never to both.
KILN_DEVICE void place_slot(const GroupParams& params, int slot, SlotChoice choice,
                            const int* first_rows) {
  if (choice.expert < 0) {
    params.slots[slot] = {kNoRow, 0.0f};
    return;
  }
  const int row = first_rows[choice.expert] + choice.rank;
  params.slots[slot] = {row, kWeightOnInput ? 1.0f : choice.weight};
  params.grouping.row_tokens[row] = slot / kSlots;
  if constexpr (kWeightOnInput) params.grouping.row_weights[row] = choice.weight;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_group(const __grid_constant__ GroupParams params) {
  __shared__ int counts[kStoredExperts];
  __shared__ int first_rows[kStoredExperts];  // of this block's slots
  __shared__ SlotChoice local_choices[kOneBlockTokens * kSlots];
  for_each_expert([&](int expert) { counts[expert] = first_rows[expert] = 0; });
  __syncthreads();

  const u32 block_tokens = ceil_div<u32>(params.tokens, gridDim.x);
  const TokenRange tokens{int(min(blockIdx.x * block_tokens, params.tokens)),
                          int(min((blockIdx.x + 1) * block_tokens, params.tokens))};
  const int first_slot = tokens.begin * kSlots + threadIdx.x;
  const int end_slot = tokens.end * kSlots;
  SlotChoice* choices = params.count && params.place ? local_choices : params.choices;
  // Counting has waited for all that is older than the layer, and nothing behind reads the grouping
  // ahead of its own wait.
  if (!params.count) let_next_kernel_start();
  join_kernel_chain();

  SlotChoice choice{};
  if (params.count) {
    count_slots(params, tokens, counts, choices);
  } else {
    // It shares the round trip of the counts.
    if (first_slot < end_slot) choice = choices[first_slot];
    sum_block_counts(params.block_counts, counts, first_rows);
  }
  __syncthreads();
  if (!params.place) {
    for_each_expert([&](int expert) {
      params.block_counts[blockIdx.x * kStoredExperts + expert] = counts[expert];
    });
    return;
  }

  if (blockIdx.x == 0 && threadIdx.x < kiln::gemm::kMostStripes)
    params.stripe_reports[threadIdx.x] = 0;
  list_token_tiles<kStoredExperts>(
      params.grouping, params.token_tile, [&](int expert) { return counts[expert]; },
      [&](int expert, int earlier_rows) {
        first_rows[expert] += earlier_rows;
        return earlier_rows;
      });
  __syncthreads();
#pragma unroll 1
  for (int slot = first_slot; slot < end_slot; slot += kThreads) {
    if (params.count || slot != first_slot) choice = choices[slot];
    place_slot(params, slot, choice, first_rows);
  }
}
