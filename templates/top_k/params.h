// The top-k kernel's arguments, shared by host and device. Strides are in elements.
#pragma once

#include "common/paged_batch.h"

namespace kiln::top_k {

// [tokens, heads, ...].
template <typename T>
struct Rows {
  T* data;
  long long token_stride;
  long long head_stride;
};

struct Params {
  Rows<const float> scores;
  Rows<int> indices;
  const int* lens;  // may be null
  int columns;      // that both the scores and the block table have
  PagedBatch batch;
};

// Of shared memory, beside the list of candidates.
constexpr int kScratchBytesPerThread = 20;
constexpr int kFixedScratchBytes = 400;

// Of shared memory, beside a staged row.
constexpr int kHistogramBytes = 512;
constexpr int kFixedStagingBytes = 304;

}  // namespace kiln::top_k
