// The arguments of a rotary embedding, shared by host and device. Strides are in elements.
#pragma once

namespace kiln {

// One integer for each token.
struct TokenIndices {
  const void* data;
  long long stride;
  bool is_int64;
};

// A row for each position: cosines, then sines.
struct RopeTable {
  const void* data;
  long long stride;
  int last_position;
  bool is_float32;
};

}  // namespace kiln
