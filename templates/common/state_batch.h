// A ragged batch whose requests keep their states in a pool. Shared by host and device.
#pragma once

namespace kiln {

struct StateBatch {
  const int* q_starts;    // null: each token is a request
  const int* slots;       // null: each request has the slot of its index
  const void* has_state;  // null: all have
  long long slots_stride;
  long long has_state_stride;
  int has_state_bytes;  // of one flag: 1 or 4
  int tokens;
  int requests;
  int pool_slots;
};

// [tokens, any width] 16-bit elements.
struct TokenRows {
  unsigned short* data;
  long long stride;
};

// Weights that are float32 in some checkpoints and 16-bit elements in others.
struct Weights {
  const void* data;
  bool is_float;
};

}  // namespace kiln
