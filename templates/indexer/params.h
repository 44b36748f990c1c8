// The indexer's arguments and workspace records, shared by host and device.
#pragma once

#include "common/paged_batch.h"

namespace kiln::indexer {

// Indexed by token and head, or by page and offset. Strides are in bytes.
struct Array {
  char* data;
  long long outer_stride;
  long long inner_stride;
};

// Neighbouring tokens of one request, which meet each key together.
struct alignas(16) Tile {
  long long cost_before;  // of all earlier tiles
  int request;
  int first_token;
  int tokens;
  int first_position;  // negative when there are more queries than keys
  int keys;            // that its last token sees; never 0
};

struct alignas(16) Plan {
  long long cost;
  int tiles;
};

// A scoring block's place in the plan, in its shared memory.
struct alignas(16) Start {
  long long plan_cost;
  int tile;
};

struct Params {
  Array q;
  Array k;
  Array k_scale;
  Array weights;  // data may be null
  Array scores;
  int* lens;
  PagedBatch batch;
  const int* kv_lens;
  int tokens;
  int pages;
  int max_keys;  // that both the block table and the scores have room for
  int columns;
  Plan* plan;  // null: the tokens are so few that each scoring block plans for itself
  Tile* tiles;
};

}  // namespace kiln::indexer
