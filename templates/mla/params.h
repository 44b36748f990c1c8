// The MLA kernels' arguments and workspace records, shared by host and device.
#pragma once

#include "common/rope_table.h"
#include "common/tensor_map.h"

namespace kiln::mla {

// The values are a cache row's first: its latent part, and its rope part if they reach that far.
constexpr int kValueDim = 512;
constexpr int kRopeDim = 64;
constexpr int kScaleGroupDim = 128;  // latent values that share one of a row's float32 scales
constexpr int kExponentBytes = 8;    // of a row with an E8M0 scale for each 64 latent values
constexpr int kOutGroupDim = 32;     // FP8 outputs that share a scale

// A partial row is kValueDim weighted means, as elements, or for batch invariance the sums, as
// floats. Then come a maximum and a denominator for each 64 of them. Those pairs are equal: with
// one of its own, a warp updates its columns without waiting for another.
constexpr int kMeansRowBytes = kValueDim * 2 + 128;  // padded to whole lines
constexpr int kSumsRowBytes = kValueDim * 4 + 64;

// Rows by (token, head) or by (page, slot in the page). Strides are in bytes.
struct RowTensor {
  char* data;
  long long outer_stride;
  long long inner_stride;
};

struct Cache {
  RowTensor latent;
  RowTensor rope;
  RowTensor group_scales;
};

// A second cache, and the slots of it that each token lists.
struct ExtraKeys {
  Cache cache;
  const int* indices;
  long long row_words;
  unsigned slots;
};

// In sparse attention each token counts as a request, whose table row lists slots instead of pages.
struct Batch {
  const int* q_starts;
  const int* kv_lens;  // in sparse attention, the lengths of the lists
  const int* table;
  long long table_row_words;
  int table_entry_words;  // 2 for int64 page ids, of which the low word is read
  unsigned entry_limit;   // the cache's pages, or its slots
  int requests;
  int tokens;
  int kv_capacity;  // the most keys that a request can have
};

// The blocks of a team are neighbours that attend different rows to the same keys.
struct Grid {
  int teams;
  int team_blocks;
  unsigned team_reciprocal;  // 2^31 / team_blocks, rounded up
  int cut_steps;             // what cutting units costs a team, in steps
};

// A block's part in merging a unit whose keys were cut. Block b owns record 2b for a unit that an
// earlier team began, and record 2b + 1 for one that it begins itself.
struct alignas(32) MergeRecord {
  int parts;  // 0: the record is unused
  int teams;  // that share the merge
  int rank;   // among those
  int first_row;
  int rows;
  int leading_partial;  // the first part's place among the partial rows
  int pooled_partial;   // the second's
  int pooled_stride;    // from there to each further one's
};

struct Params {
  TensorMap latent_map;  // (dim, slot in the page, page); only where TMA loads the cache
  TensorMap rope_map;
  Batch batch;
  Grid grid;
  RowTensor q_latent;
  RowTensor q_rope;
  Cache cache;
  RowTensor out;
  RowTensor lse;                 // its data may be null
  const float* device_kv_scale;  // null: host_kv_scale
  float host_kv_scale;
  float scale_log2;  // scores times this are base-2 exponents
  bool evict_first;  // of the cache, from L2
  MergeRecord* records;
  char* partials;
  ExtraKeys extra;
  const float* sinks;
  TokenIndices positions;
  RopeTable cos_sin;
  RowTensor out_scales;
  float q_norm_eps;
};

}  // namespace kiln::mla
