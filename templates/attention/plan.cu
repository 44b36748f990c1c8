// Opens a run that has prefill work: clears the ticket counter, divides the SMs between prefill and
// decode, and picks the requests whose keys are spread over several blocks.
#include "attention/live_keys.cuh"
#include "attention/prefill_tile.cuh"
#include "common/threads.cuh"

// Rates of an H100, the first a cautious one: a prefill that ends late on a few SMs costs more than
// the overlap won.
constexpr float kPrefillFlopsPerSmUs = 3.7e6f;
constexpr float kDecodeBytesPerUs = 3.1e6f;
constexpr int kMostSmsForPrefillPercent = 35;
// A shorter piece would save less than its fold costs.
constexpr int kLeastPieceKeys = 512;

KILN_DEVICE int keys_of_middle_query(const Scoring& scoring, int index, const Request& request) {
  const int position = request.position(request.q_len / 2);
  const int first_key = first_visible_key(position);
  const int keys = max(visible_keys_end(position, request.kv_len) - first_key, 0);
  if constexpr (!kMaskCode) return keys;
  QueryBlock middle = QueryBlock::of(index, request);
  middle.first.token += request.q_len / 2;
  middle.first.position = position;
  middle.tokens = 1;
  return min(keys, LiveKeys(scoring, middle, first_key).count());
}

struct Load {
  float decode_us = 0.0f;
  float prefill_sm_us = 0.0f;
  float tiles = 0.0f;
  int longest_keys = 0;  // of a prefill request

  KILN_DEVICE void add(const PrefillParams& params, int index) {
    const Batch& batch = params.batch;
    const Request request = load_request(batch, index);
    if (request.q_len == 0) return;
    const float keys = keys_of_middle_query(params.scoring, index, request);
    if (request.q_len <= batch.decode_max_q) {
      decode_us += keys * (kKvHeads * (kHeadDim + kValueDim) * kKvBytes / kDecodeBytesPerUs);
      return;
    }
    const float own_tiles = ceil_div(request.q_len, kTileTokens) * kPacks * kSlices;
    tiles += own_tiles;
    prefill_sm_us += own_tiles * (keys + 2 * kKeyTile) *
                     (2 * kTileRows * (kHeadDim + kValueDim) / kPrefillFlopsPerSmUs);
    longest_keys = max(longest_keys, request.kv_len - Pieces(request, 1).keys_begin);
  }
};

KILN_DEVICE Load measure(const PrefillParams& params) {
  __shared__ float sums[3][kThreads / 32];
  __shared__ int longest[kThreads / 32];
  Load own;
  for (int index = threadIdx.x; index < params.batch.requests; index += kThreads) {
    own.add(params, index);
  }
  longest[threadIdx.x / 32] = __reduce_max_sync(kAllLanes, own.longest_keys);
  return {block_prefix_sum(own.decode_us, sums[0]).total,
          block_prefix_sum(own.prefill_sm_us, sums[1]).total,
          block_prefix_sum(own.tiles, sums[2]).total,
          __reduce_max_sync(kAllLanes, longest[lane_index() % (kThreads / 32)])};
}

// Prefill is bound by the tensor cores and decode by memory, which most of the SMs can saturate.
// When a few SMs can finish the prefill in the time that the decode streams, the two run side by
// side. Otherwise each gets the whole GPU in turn.
KILN_DEVICE int sms_for_prefill(const Load& load, int sms) {
  if (load.tiles == 0.0f) return 0;
  const float tiles_per_sm = floorf(__fdividef(load.decode_us * load.tiles, load.prefill_sm_us));
  const bool fits = load.tiles * 100 < tiles_per_sm * (sms * kMostSmsForPrefillPercent);
  return fits ? ceilf(__fdividef(load.tiles, tiles_per_sm)) : sms;
}

// As short as still lets all pieces run in one wave.
KILN_DEVICE int piece_keys_for(int longest_keys, int pieces) {
  const int keys = max(ceil_div(longest_keys, pieces), kLeastPieceKeys);
  const int whole_steps = ceil_div(keys, kKeyTile) * kKeyTile;
  return kCutsKeys ? min(whole_steps, kPieceKeys) : whole_steps;
}

// Returns how many tokens the spread requests have.
KILN_DEVICE int spread_requests(const PrefillParams& params, int piece_keys, bool sms_idle) {
  __shared__ u32 scratch[2][kThreads / 32];
  u32 rows_taken = 0;
  u32 tokens = 0;
  for (int first = 0; first < params.batch.requests; first += kThreads) {
    const int index = first + threadIdx.x;
    const Request request =
        index < params.batch.requests ? load_request(params.batch, index) : Request{};
    const u32 rows = spread_rows_wanted(params.batch, request, piece_keys, sms_idle);
    const PrefixSum<u32> row_sum = block_prefix_sum(rows, scratch[0]);
    const bool spread = rows > 0 && rows_taken + row_sum.before + rows <= kSpreadRows;
    const PrefixSum<u32> token_sum = block_prefix_sum<u32>(spread ? request.q_len : 0, scratch[1]);
    if (index < params.batch.requests) {
      params.spread_rows[index] = spread ? int(rows_taken + row_sum.before) : kNotSpread;
    }
    for (int token = 0; spread && token < request.q_len; ++token) {
      params.spread_tokens[tokens + token_sum.before + token] = {index, token};
    }
    rows_taken = min(rows_taken + row_sum.total, kSpreadRows);
    tokens += token_sum.total;
  }
  return tokens;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_plan(const __grid_constant__ PrefillParams params) {
  join_kernel_chain();
  const int sms = params.sm_count;
  Plan plan{.prefill_blocks = sms, .decode_sms = sms, .piece_keys = kCutKeys};
  const bool may_share = kShareSms && params.batch.decode_max_q > 0;
  if constexpr (kBatchInvariant) {
    plan.spread_tokens = spread_requests(params, kCutKeys, params.may_idle);
  } else if (may_share || params.may_idle) {
    const Load load = measure(params);
    if (may_share) plan.prefill_blocks = sms_for_prefill(load, sms);
    if (plan.prefill_blocks < sms) plan.decode_sms = sms - plan.prefill_blocks;
    if (params.may_idle) {
      const int pieces = __fdividef(plan.prefill_blocks, fmaxf(load.tiles, 1.0f));
      if (pieces > 1) plan.piece_keys = piece_keys_for(load.longest_keys, pieces);
      plan.spread_tokens = spread_requests(params, plan.piece_keys, pieces > 1);
    }
  }
  if (threadIdx.x == 0) *params.plan = plan;
}
