// The first phase: a block holds one block of keys, and takes to it all the queries that chose it.
// Writing the partial rows bounds it. It runs on sm_80 and later.
//
// A row is a choice and one of its query heads. Each warpgroup takes 64 rows at a time, on its own.
// Items are claimed from a counter, one KV head after another, so that its queries stay in L2.
#include "attention/request.cuh"
#include "common/tma.cuh"
#include "sparse_prefill/params.h"
#include "sparse_prefill/tile.cuh"

using namespace kiln::sparse_prefill;

constexpr int kPassRows = kThreads / 2;  // 16 for each warp
using QTile = PanelTile<kPassRows>;
using KvTile = PanelTile<kSparseBlock>;

struct Shared {
  static constexpr int kKvBytes = kPanels * KvTile::kPanelBytes;
  static constexpr int kChoices = 2 * kKvBytes + kPanels * QTile::kPanelBytes;
  static_assert(kChoices + 4 * (kItemChoices + 1) == kSharedBytes);

  static KILN_DEVICE u32 base() { return kWgmma ? kSharedBase : shared_address(dynamic_shared); }
  static KILN_DEVICE KvTile k() { return {base()}; }
  static KILN_DEVICE KvTile v() { return {base() + kKvBytes}; }
  static KILN_DEVICE QTile q() { return {base() + 2 * kKvBytes}; }
  static KILN_DEVICE u32* choices() {
    return static_cast<u32*>(__cvta_shared_to_generic(base() + kChoices));
  }
  static KILN_DEVICE u32& ticket() { return choices()[kItemChoices]; }
};

// Keys past the end become zeros: their slots may hold NaN, which no mask removes from V.
KILN_DEVICE void copy_keys(const Params& params, const Item& item, int kv_head) {
  constexpr int kRowsTogether = kThreads / kRowLanes;
  constexpr int kPasses = ceil_div(kSparseBlock, kRowsTogether);
  // The shift gives 0, but not provably: addresses kept from item to item would cause spills.
  const u32 thread = threadIdx.x + (item.keys >> 8);
  const int lane = thread % kRowLanes;
  const auto row_of = [&](int pass) { return pass * kRowsTogether + int(thread / kRowLanes); };
  // Each of a row's lanes looks up the page of one pass.
  static_assert(kPasses <= kRowLanes);
  const int own_page = page_of_key(params.batch, item.source, item.first_key + row_of(lane),
                                   item.first_key + item.keys);
#pragma unroll 1
  for (int pass = 0; pass < kPasses; ++pass) {
    const int page = __shfl_sync(kAllLanes, own_page, pass, kRowLanes);
    if (kSparseBlock % kRowsTogether != 0 && row_of(pass) >= kSparseBlock) break;
    const auto copy = [&](KvTile target, const HeadTensor& cache) {
      const int key = item.first_key + row_of(pass);
      copy_row<true>(target, row_of(pass), lane,
                     key_address(cache, item.source, page, key, kv_head),
                     page_exists(params.batch, page));
    };
    copy(Shared::k(), params.k);
    copy(Shared::v(), params.v);
  }
}

// A warp's part in one item.
struct Rows {
  const Params& params;
  int kv_head;
  u32 count;
  int keys;
  int token_to_keys;

  // Into the warp's own 16 rows of the tile.
  KILN_DEVICE void copy_queries(u32 first) const {
#pragma unroll 2
    for (int offset = lane_index() / kRowLanes; offset < 16; offset += 32 / kRowLanes) {
      const u32 row = first + offset;
      copy_row<false>(Shared::q(), threadIdx.x / 32 * 16 + offset, lane_index() % kRowLanes,
                      token_address(params.q, choice_of(row) / kTopK, head_of(row)), row < count);
    }
    commit_copies();
  }

  // It leaves the queries of the warp's next rows on their way.
  KILN_DEVICE void attend(u32 first) const {
    const int lane = lane_index();
    u32 queries[kHeadDim / 4];
    wait_for_copies<0>();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kHeadDim / kMmaDepth; ++step) {
      load_matrices(queries + 4 * step, Shared::q().row_address(step / 4, threadIdx.x / 32 * 16) +
                                            swizzled(lane % 16, step % 4 * 2 + lane / 16));
    }
    __syncwarp();
    if (first + kPassRows < count) copy_queries(first + kPassRows);

    float scores[kSparseBlock / 2];
    multiply<false>(scores, queries, Shared::k());
    const u32 row = first + lane / 4;
    const float factors[2] = {weigh(row, scores), weigh(row + 8, scores + 2)};
    u32 weights[kSparseBlock / 4];
#pragma unroll
    for (int i = 0; i < kSparseBlock / 4; ++i) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);

    float sums[kHeadDim / 2];
    multiply<true>(sums, weights, Shared::v());
    store_partial(row, sums, factors[0]);
    store_partial(row + 8, sums + 2, factors[1]);
  }

 private:
  KILN_DEVICE u32 choice_of(u32 row) const {
    return Shared::choices()[min(row, count - 1) / kGroup];
  }
  KILN_DEVICE int head_of(u32 row) const { return kv_head * kGroup + row % kGroup; }
  KILN_DEVICE i64 partial_of(u32 row) const {
    return i64{choice_of(row)} * (kKvHeads * kGroup) + head_of(row);
  }

  // The lane's pairs of the row lie 4 apart. Returns what normalises the row.
  KILN_DEVICE float weigh(u32 row, float* scores) const {
    const int seen = min(int(choice_of(row) / kTopK) + token_to_keys, keys);
    if (seen < kSparseBlock) {
      const int own_seen = seen - lane_index() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kSparseBlock / 4; ++i) {
        if (i / 2 * 8 + i % 2 >= own_seen) scores[i / 2 * 4 + i % 2] = minus_infinity();
      }
    }
    const float maximum =
        __fmul_rn(fmaxf(row_maximum<kSparseBlock>(scores), kLowestFloat), params.scale_log2);

    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kSparseBlock / 4; ++i) {
      float& score = scores[i / 2 * 4 + i % 2];
      score = fast_exp2(fmaf(score, params.scale_log2, -maximum));
      sums[i % 2] += score;
    }
    const float denominator = row_sum(sums[0] + sums[1]);
    if (row < count && lane_index() % 4 == 0)
      params.softmaxes[partial_of(row)] = {maximum, denominator};
    return fast_reciprocal(denominator);
  }

  // Each chunk is four of a lane's pairs, as they come. The merge kernel puts them in order.
  KILN_DEVICE void store_partial(u32 row, const float* sums, float factor) const {
    if (row >= count) return;
    auto* chunks = reinterpret_cast<uint4*>(params.partials + partial_of(row) * kHeadDim);
    const auto pair = [&](int i) { return pack(sums[4 * i] * factor, sums[4 * i + 1] * factor); };
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; i += 4) {
      __stcs(chunks + i + lane_index() % 4, uint4{pair(i), pair(i + 1), pair(i + 2), pair(i + 3)});
    }
  }
};

KILN_DEVICE void attend_item(const Params& params, const Item& item, int kv_head) {
  const int* choices = params.sorted_choices + i64{kv_head} * params.choices + item.first;
  static_assert(kItemChoices <= kThreads);
  const int choice = threadIdx.x < item.count ? choices[threadIdx.x] : 0;
  copy_keys(params, item, kv_head);
  if (threadIdx.x < kItemChoices) Shared::choices()[threadIdx.x] = choice;
  __syncthreads();

  const Rows rows{params, kv_head, u32(item.count) * kGroup, item.keys, item.token_to_keys};
  const u32 own_first = warp_index() * 16;
  rows.copy_queries(own_first);
  wait_for_copies<0>();
  if constexpr (kWgmma) fence_async_proxy();
  __syncthreads();

  // A warp without rows keeps its warpgroup company.
  constexpr u32 kRowsInStep = kWgmma ? 64 : 16;
#pragma unroll 1
  for (u32 first = own_first; first / kRowsInStep * kRowsInStep < rows.count; first += kPassRows) {
    rows.attend(first);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    sparse_prefill_attend(const __grid_constant__ Params params) {
  if (kWgmma && threadIdx.x == 0) trap_unless_shared_base_holds();
  join_kernel_chain();

  for (u32 ticket = blockIdx.x;; ticket = Shared::ticket()) {
    int kv_head = 0;
    while (ticket >= params.counts[kv_head].items) {
      ticket -= params.counts[kv_head].items;
      if (++kv_head == kKvHeads) return;
    }
    const Item item = params.items[i64{kv_head} * params.choices + ticket];
    attend_item(params, item, kv_head);
    // The last warp has the fewest rows.
    if (threadIdx.x == kThreads - 1)
      Shared::ticket() = gridDim.x + atomicAdd(params.tickets_claimed, 1);
    __syncthreads();
  }
}
