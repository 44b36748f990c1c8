// Sums each token's weighted expert outputs in slot order, so that every run gives the same bits.
// A thread makes 8 elements at a time, and has the loads of all their slots in flight together.
//
// With kStriped, it runs beside the down projection and follows it from stripe to stripe.
#include "common/chunk.cuh"
#include "gemm/stripes.cuh"
#include "moe/params.h"

using namespace kiln::moe;

// Evict-first, so that the stream does not push out the rows that the down projection left in L2.
// Predicated, since a branch would keep the loads apart.
KILN_DEVICE uint4 read_once_if(bool condition, const Element* source) {
  uint4 chunk{};
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.b32 wanted, %4, 0;\n"
      "@wanted ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%5];\n"
      "}"
      : "+r"(chunk.x), "+r"(chunk.y), "+r"(chunk.z), "+r"(chunk.w)
      : "r"(int{condition}), "l"(source)
      : "memory");
  return chunk;
}

// `column` points into row 0.
template <typename RowOf, typename WeightOf>
KILN_DEVICE uint4 sum_slots(const Element* column, u32 row_stride, RowOf row_of,
                            WeightOf weight_of) {
  uint4 chunks[kSlots];
#pragma unroll
  for (int k = 0; k < kSlots; ++k) {
    const int row = row_of(k);
    chunks[k] = read_once_if(row != kNoRow, column + u64{u32(row)} * row_stride);
  }
  Chunk sum{};
#pragma unroll
  for (int k = 0; k < kSlots; ++k) {
    const float weight = weight_of(k);
    const Chunk chunk = unpack_chunk(chunks[k]);
#pragma unroll
    for (int i = 0; i < kChunkElements; ++i) {
      sum.values[i] = fmaf(weight, chunk.values[i], sum.values[i]);
    }
  }
  return pack_chunk(sum);
}

KILN_DEVICE void combine_whole_rows(const CombineParams& params) {
  constexpr int kChunksPerToken = kHidden / kChunkElements;
  const u64 index = u64{blockIdx.x} * kThreads + threadIdx.x;
  const bool exists = index / kChunksPerToken < params.tokens;
  const i64 token = exists ? index / kChunksPerToken : 0;
  const int column = index % kChunksPerToken * kChunkElements;

  // The grouping is older than the kernel ahead.
  SlotResult slots[kSlots];
#pragma unroll
  for (int k = 0; k < kSlots; ++k) slots[k] = params.slots[token * kSlots + k];
  join_kernel_chain();
  if (!exists) return;
  *reinterpret_cast<uint4*>(params.out + token * params.out_stride + column) = sum_slots(
      params.rows + column, kHidden, [&](int k) { return slots[k].row; },
      [&](int k) { return slots[k].weight; });
}

// Eight neighbouring lanes read one cache line of each of a token's rows, and share out its slots.
struct LineSlots {
  static constexpr int kLanes = 8;
  static constexpr int kEach = ceil_div(kSlots, kLanes);

  SlotResult own[kEach];

  KILN_DEVICE LineSlots(const CombineParams& params, u32 token) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int k = i * kLanes + lane_index() % kLanes;
      own[i] = token < params.tokens && k < kSlots ? params.slots[token * kSlots + k]
                                                   : SlotResult{kNoRow, 0.0f};
    }
  }

  // For a whole warp.
  KILN_DEVICE uint4 sum(const Element* column, u32 row_stride) const {
    return sum_slots(
        column, row_stride,
        [&](int k) { return __shfl_sync(kAllLanes, own[k / kLanes].row, k, kLanes); },
        [&](int k) { return __shfl_sync(kAllLanes, own[k / kLanes].weight, k, kLanes); });
  }

  // For a whole warp that has read the lines. L2 then need never write them back.
  KILN_DEVICE void discard(const Element* column, u32 row_stride) const {
    const Element* line = column - lane_index() % kLanes * kChunkElements;
    __syncwarp();
#pragma unroll
    for (const SlotResult& slot : own) {
      if (slot.row == kNoRow) continue;
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(line + u64{u32(slot.row)} * row_stride)
                   : "memory");
    }
  }
};

KILN_DEVICE void combine_stripes(const CombineParams& params) {
  const kiln::gemm::Stripes& stripes = params.stripes;
  const u32 row_chunks = stripes.columns / kChunkElements;
  const u32 own_first = blockIdx.x * kThreads + threadIdx.x;
  // The down projection has waited for all that is older, and writes only the workspace.
  let_next_kernel_start();

#pragma unroll 1
  for (int stripe = 0; stripe * stripes.columns < kHidden; ++stripe) {
    u32 token = own_first / row_chunks;
    LineSlots slots(params, token);
    wait_for_stripe(stripes, stripe);
#pragma unroll 1
    for (u32 index = own_first; __any_sync(kAllLanes, token < params.tokens);) {
      const u32 column = (index - token * row_chunks) * kChunkElements;
      index += gridDim.x * kThreads;
      const u32 next_token = index / row_chunks;
      const LineSlots next_slots(params, next_token);

      const Element* source = params.rows + stripe * stripes.stride + column;
      const uint4 sum = slots.sum(source, stripes.columns);
      Element* target = params.out + token * params.out_stride + stripe * stripes.columns + column;
      if (token < params.tokens) __stcs(reinterpret_cast<uint4*>(target), sum);
      slots.discard(source, stripes.columns);
      token = next_token;
      slots = next_slots;
    }
  }
  wait_for_previous_kernel();
}

// Without a count of blocks, ptxas saves registers by keeping only two loads in flight.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    moe_combine(const __grid_constant__ CombineParams params) {
  if constexpr (kStriped) {
    combine_stripes(params);
  } else {
    combine_whole_rows(params);
  }
}
