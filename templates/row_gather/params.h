// The kernel's argument. Shared by host and device.
#pragma once

#include "common/integer_matrix.h"
#include "common/state_batch.h"

namespace kiln::row_gather {

enum class ScaleType : int { kValue, kE8m0, kElement, kFloat };

struct Scales {
  ScaleType type;
  float value;  // of ScaleType::kValue, which has no data
  const void* data;
  long long row_stride;
  long long block_stride;
  int block_chunks;  // 16-byte chunks of a row that share a scale
};

struct Ngrams {
  StateBatch batch;  // a request's slot is its index
  IntegerMatrix token_ids;
  IntegerMatrix history;
  const long long* multipliers;
  const long long* head_sizes;
  const long long* head_offsets;
  int pad_token;
  bool stop_at_pad;
};

struct Params {
  unsigned short* out;
  long long token_stride;
  long long head_stride;
  const char* table;
  long long row_bytes;  // from one row to the next
  Scales scales;
  IntegerMatrix indices;
  Ngrams ngrams;
  int first_row;
  int rows;
  int tokens;
};

}  // namespace kiln::row_gather
