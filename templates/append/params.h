// The append kernel's arguments, shared by host and device. Strides are in elements.
#pragma once

#include "common/rope_table.h"

namespace kiln::append {

// [tokens, heads, dim].
struct TokenRows {
  unsigned short* data;
  long long token_stride;
  long long head_stride;
};

// [pages, page_size, heads, ...]. Flat slots are pages of one.
struct CacheArray {
  void* data;
  long long page_stride;
  long long slot_stride;
  long long head_stride;
};

// The keys, or the values.
struct Transfer {
  TokenRows source;
  CacheArray cache;
  CacheArray scales;  // given ones have only a head stride
  float host_scale;   // stands in for given scales whose data is null
};

struct Params {
  Transfer keys;
  Transfer values;
  TokenRows queries;
  TokenIndices slots;
  TokenIndices positions;
  RopeTable cos_sin;
  long long slot_count;
  unsigned tokens;
  unsigned q_heads;
  // The grid takes the keys first, then the values, then the queries.
  unsigned first_value_block;
  unsigned first_query_block;
};

}  // namespace kiln::append
