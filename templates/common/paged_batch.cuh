// Look-ups in a ragged batch and its block table.
#pragma once

#include "common/numeric.cuh"
#include "common/paged_batch.h"

using kiln::PagedBatch;

constexpr int kNoRequest = -1;

KILN_DEVICE int request_of_token(const PagedBatch& batch, int token) {
  // Counts the starts at or before the token.
  int low = 0;
  for (int high = batch.requests + 1; low < high;) {
    const int middle = low + (high - low) / 2;
    if (batch.q_starts[middle] <= token) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low > batch.requests ? kNoRequest : low - 1;
}

KILN_DEVICE const int& page_id(const PagedBatch& batch, int request, u32 entry) {
  return batch.page_ids[request * batch.table_row_words + entry * batch.table_entry_words];
}
