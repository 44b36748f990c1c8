// The attention kernels' arguments and workspace records, shared by host and device.
#pragma once

#include "common/tensor_map.h"
#include "variants/inputs.h"

namespace kiln::attention {

// Strides are in bytes. Only a paged cache has a page stride.
struct HeadTensor {
  char* data;
  long long page_stride;
  long long token_stride;
  long long head_stride;
};

struct Batch {
  const int* q_starts;
  const int* kv_lens;         // null: they follow from kv_starts
  const int* kv_starts;       // contiguous KV: in rows. CSR lists: in pages. Block table: null
  const int* last_page_lens;  // CSR lists without kv_lens
  const int* page_ids;
  long long table_row_words;  // 1 for CSR lists, where a request's "row" is its start
  int table_entry_words;      // 2 for int64 page ids, of which the low word is read
  int capacity;               // rows of contiguous KV, entries of the lists, or of a table's row
  int pages;
  int requests;
  int tokens;
  int decode_max_q;  // requests with longer queries are the prefill kernel's
};

// An FP8 tensor's scale for each request and KV head. Strides are in floats.
struct Scale {
  const float* data;  // null: `value` serves all
  long long request_stride;
  long long head_stride;
  float value;
};

// Factors that end in _log2 make scores base-2 exponents.
struct Scoring {
  float scale_log2;
  float cap_log2;
  float inverse_cap_log2;
  int tree_words;
  const int* tree_mask;
  long long tree_token_words;
  const float* alibi_slopes;
  Scale q_scale;
  Scale k_scale;
  variants::InputViews mask_inputs;
  variants::InputViews score_inputs;
};

struct Output {
  HeadTensor out;
  HeadTensor lse;  // data may be null
  const float* sinks;
  Scale v_scale;
};

struct Inputs {
  HeadTensor q;
  HeadTensor k;
  HeadTensor v;
  HeadTensor k_token_scales;
  HeadTensor v_token_scales;
};

// Written by the plan kernel.
struct Plan {
  unsigned tickets_claimed;
  int prefill_blocks;
  int decode_sms;
  int piece_keys;  // of the requests that are spread
  int spread_tokens;
};

// A partial row is value_dim sums, the running maximum, the denominator, and padding to a whole
// 32-byte sector: reading back one that was partly written costs a trip to DRAM.
constexpr int kPartialExtraFloats = 8;

// As many as can meet over one unit.
constexpr int kMostDecodeBlocks = 1023;

struct DecodeParams {
  Batch batch;
  const Plan* plan;              // null unless the prefill kernel runs just ahead
  unsigned long long* meetings;  // one for each slot
  float* partials;
  Inputs inputs;
  Output output;
  HeadTensor selected_blocks;
  int selected_count;
  Scoring scoring;  // last, since its long tail is seldom read
};

// Under batch_invariant, keys are cut at multiples of this, rounded up to whole steps. Changing it
// changes output bits.
constexpr int kLeastCutKeys = 2048;
// A stashed row is its sums, the running maximum and the denominator.
constexpr int kStashExtraFloats = 2;
// Partial rows for the requests whose keys are spread, in pieces, over several blocks.
constexpr int kSpreadRows = 32768;
constexpr int kNotSpread = -1;

struct alignas(8) SpreadToken {
  int request;
  int token;
};

// Also the plan and fold kernels'.
struct PrefillParams {
  Batch batch;
  Inputs inputs;
  Scoring scoring;
  Output output;
  Plan* plan;
  int sm_count;
  bool may_idle;     // by the host's count, the tiles could leave half of the SMs idle
  int* spread_rows;  // each request's first partial row, or kNotSpread
  SpreadToken* spread_tokens;
  float* partials;  // kSpreadRows rows
  float* stashes;   // a tile's rows for each block
};

struct WgmmaPrefillParams {
  TensorMap q;  // (dim, head, token)
  TensorMap k;  // (dim, token, head, page)
  TensorMap v;
  PrefillParams common;
};

}  // namespace kiln::attention
