// Block-sparse prefill where blocks are too small to be worth gathering queries for. It runs on
// sm_80 and later, and the rate at which L2 feeds the SMs bounds it.
//
// A block is one warp, and takes 16 query heads of one token through that token's list. So a
// thousand tokens are under way at once, all under one KV head. They pass through their ascending
// lists side by side, and DRAM is read about once for all of them.
#include "attention/request.cuh"
#include "attention/softmax.cuh"
#include "common/paged_batch.cuh"
#include "sparse_prefill/params.h"
#include "sparse_prefill/tile.cuh"

using namespace kiln::sparse_prefill;

constexpr int kRowTiles = ceil_div(kGroup, kSweepRows);
using KvTile = PanelTile<kStepKeys>;
constexpr int kTileBytes = kPanels * KvTile::kPanelBytes;
static_assert(kThreads == 32 && kStepKeys <= 32 && kSharedBytes == kSweepTiles * kTileBytes);

constexpr int kNoKey = 0x7fffffff;

// A step's keys, one for each lane.
struct StepKeys {
  int key;  // kNoKey if the token does not see it
  int page;

  KILN_DEVICE u32 seen() const { return __ballot_sync(kAllLanes, key != kNoKey); }
};

// Walks a token's list. Each look-up goes out a step before the one that needs it.
struct ListReader {
  const Params& params;
  const int* list;
  int source;
  int keys_end;
  u32 place = lane_index() % kStepKeys;  // of `block`, among the list's keys
  u32 block = block_at(place);
  StepKeys ahead = look_up();

  // Up to the last block that the token sees: early in a prompt, most of a list is padding.
  KILN_DEVICE int count_steps() const {
    u32 blocks = 0;
#pragma unroll 4
    for (int i = lane_index(); i < params.selected_count; i += 32) {
      if (is_seen(list[i])) blocks = i + 1;
    }
    return ceil_div<u32>(__reduce_max_sync(kAllLanes, blocks) * kSparseBlock, kStepKeys);
  }

  // Past the list's end, there are no keys.
  KILN_DEVICE StepKeys next() {
    const StepKeys keys = ahead;
    ahead = look_up();
    return keys;
  }

 private:
  KILN_DEVICE bool is_seen(u32 listed) const {
    return listed < ceil_div<u32>(keys_end, kSparseBlock);
  }

  KILN_DEVICE u32 block_at(u32 key_place) const {
    return key_place / kSparseBlock < params.selected_count ? list[key_place / kSparseBlock] : -1;
  }

  KILN_DEVICE StepKeys look_up() {
    const u32 listed = block * kSparseBlock + place % kSparseBlock;
    const int key = is_seen(block) && listed < keys_end ? listed : kNoKey;
    place += kStepKeys;
    block = block_at(place);
    return {key, page_of_key(params.batch, source, key, keys_end)};
  }
};

// K and V take turns in one ring, so that two thirds of it or more are in flight.
struct TileRing {
  const Params& params;
  int source;
  int kv_head;
  u32 offset = 0;

  KILN_DEVICE KvTile tile() const { return {shared_address(dynamic_shared) + offset}; }

  KILN_DEVICE KvTile landed() const {
    wait_for_copies<kSweepTiles - 1>();
    __syncwarp();
    return tile();
  }

  // Unseen keys become zeros: their slots may hold NaN, which no mask removes from V.
  KILN_DEVICE void refill(const HeadTensor& cache, StepKeys keys) {
    constexpr int kPassRows = 32 / kRowLanes;
    const u64 own = reinterpret_cast<u64>(key_address(cache, source, keys.page, keys.key, kv_head));
    const int first_row = lane_index() / kRowLanes;
    const u32 valid = __ballot_sync(kAllLanes, page_exists(params.batch, keys.page)) >> first_row;
    __syncwarp();
#pragma unroll
    for (int row = 0; row < kStepKeys; row += kPassRows) {
      const u64 address = __shfl_sync(kAllLanes, own, row + first_row);
      copy_row<false>(tile(), row + first_row, lane_index() % kRowLanes,
                      reinterpret_cast<const char*>(address), valid >> row & 1);
    }
    commit_copies();
    offset = offset == (kSweepTiles - 1) * kTileBytes ? 0 : offset + kTileBytes;
  }
};

// Of 16 heads. A lane has a part in two: lane / 4, and 8 further on.
struct Attention {
  const Params& params;
  int token;
  int kv_head;
  u32 first_row;
  u32 queries[kHeadDim / 4];
  float sums[kHeadDim / 2] = {};
  float maxima[2] = {kNoMaximum, kNoMaximum};
  float denominators[2] = {};  // over this lane's keys only

  KILN_DEVICE void read_queries() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32* pairs = own_pairs(params.q, half);
#pragma unroll
      for (int i = 0; i < kHeadDim / 8; ++i) queries[2 * i + half] = has(half) ? pairs[4 * i] : 0;
    }
  }

  // Turns a step's scores into the next product's left operand.
  KILN_DEVICE void weigh(float* scores, u32 seen, u32* weights) {
    const u32 own_seen = seen >> lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kStepKeys / 2; ++i) {
      const bool is_seen = own_seen >> (i / 4 * 8 + i % 2) & 1;
      scores[i] = is_seen ? __fmul_rn(scores[i], params.scale_log2) : minus_infinity();
    }
    raise_maxima(scores);
#pragma unroll
    for (int i = 0; i < kStepKeys / 4; ++i) {
      const float first = fast_exp2(scores[2 * i] - maxima[i % 2]);
      const float second = fast_exp2(scores[2 * i + 1] - maxima[i % 2]);
      denominators[i % 2] += first + second;
      weights[i] = pack(first, second);
    }
  }

  KILN_DEVICE void write() {
    pin<1>(&first_row);  // or what read_queries derived from it would be kept, and spilled
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float denominator = row_sum(denominators[half]);
      if (!has(half)) continue;
      const float factor = normalizer(denominator);
      u32* pairs = own_pairs(params.out, half);
#pragma unroll
      for (int i = 0; i < kHeadDim / 2; i += 4) {
        pairs[i] = pack(sums[i + 2 * half] * factor, sums[i + 2 * half + 1] * factor);
      }
      if (params.lse.data != nullptr && lane_index() % 4 == 0) {
        *reinterpret_cast<float*>(own_row(params.lse, half)) =
            log_sum_exp(maxima[half], denominator);
      }
    }
  }

 private:
  KILN_DEVICE int row_of(int half) const { return first_row + lane_index() / 4 + 8 * half; }
  KILN_DEVICE bool has(int half) const { return row_of(half) < kGroup; }
  KILN_DEVICE char* own_row(const HeadTensor& tensor, int half) const {
    return token_address(tensor, token, kv_head * kGroup + row_of(half));
  }
  KILN_DEVICE u32* own_pairs(const HeadTensor& tensor, int half) const {
    return reinterpret_cast<u32*>(own_row(tensor, half)) + lane_index() % 4;
  }

  KILN_DEVICE void raise_maxima(const float* scores) {
    const float tops[2] = {row_maximum<kStepKeys>(scores), row_maximum<kStepKeys>(scores + 2)};
    const auto outgrown = [&](int half) { return tops[half] > maxima[half] + kMaximumSlack; };
    if (!__any_sync(kAllLanes, outgrown(0) || outgrown(1))) return;
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float raised = outgrown(half) ? tops[half] : maxima[half];
      factors[half] = fast_exp2(maxima[half] - raised);
      maxima[half] = raised;
      denominators[half] *= factors[half];
    }
#pragma unroll
    for (int i = 0; i < kHeadDim / 2; ++i) sums[i] *= factors[i / 2 % 2];
  }
};

extern "C" __global__ void __launch_bounds__(kThreads)
    sparse_prefill_sweep(const __grid_constant__ Params params) {
  join_kernel_chain();
  const Batch& batch = params.batch;
  const int token = blockIdx.x / kRowTiles % batch.tokens;
  const int kv_head = blockIdx.x / kRowTiles / batch.tokens;
  const int index =
      request_of_token({.q_starts = batch.q_starts, .requests = batch.requests}, token);
  if (index == kNoRequest) return;
  const Request request = load_request(batch, index);
  const int keys_end = clamp(request.position(token - request.q_begin) + 1, 0, request.kv_len);

  const auto* list =
      reinterpret_cast<const int*>(token_address(params.selected_blocks, token, kv_head));
  ListReader reader{params, list, request.source, keys_end};
  const int steps = reader.count_steps();

  static_assert(kSweepTiles == 3);
  TileRing ring{params, request.source, kv_head};
  StepKeys keys = reader.next();
  u32 seen = keys.seen();
  ring.refill(params.k, keys);
  ring.refill(params.v, keys);
  keys = reader.next();
  ring.refill(params.k, keys);

  Attention attention{params, token, kv_head, blockIdx.x % kRowTiles * kSweepRows};
  attention.read_queries();
  // `seen` is of this step, and `keys` are the next one's.
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    float scores[kStepKeys / 2];
    multiply<false>(scores, attention.queries, ring.landed());
    ring.refill(params.v, keys);
    u32 weights[kStepKeys / 4];
    attention.weigh(scores, seen, weights);
    seen = keys.seen();
    keys = reader.next();
    multiply<true, true>(attention.sums, weights, ring.landed());
    ring.refill(params.k, keys);
  }
  attention.write();
  // The last copies write zeros, which must not land in the next block's memory.
  wait_for_copies<0>();
}
