// Brings the start of a table of pages or slots into L2, a few lines for each block.
#pragma once

#include "common/memory.cuh"

// Which entries a block needs depends on the lengths. Fetching the table's start alongside them
// takes one trip to DRAM off a small batch's critical path.
KILN_DEVICE void prefetch_table(const int* table, int rows, i64 row_words, int entries,
                                int entry_words) {
  constexpr int kLinesPerBlock = 4;
  const i64 words = (rows - 1) * row_words + i64{entries} * entry_words;
  const i64 word = (threadIdx.x * gridDim.x + blockIdx.x) * 32;
  if (threadIdx.x < kLinesPerBlock && entries > 0 && word < words) prefetch_to_l2(table + word);
}
