// For the families whose batch is `q_starts` and a `block_table`.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/paged_batch.h"
#include "descriptor/tensor.h"
#include "descriptor/tensor_check.h"
#include "support/error.h"

namespace kiln {

// Leaves kernels room to add a tile's length to any key.
constexpr std::int64_t kMaxRequestKeys = 0x7ff00000;

// Returns the axis of requests.
inline Axis check_paged_batch(const DLTensor* q_starts, const DLTensor* block_table, int device) {
  check_tensor(q_starts, device,
               {"q_starts", {kInt32}, {{"requests + 1"}}, Layout::kContiguousRows});
  if (q_starts->shape[0] == 0) {
    fail(KILN_INVALID_ARGUMENT,
         "q_starts has shape [0]; pass [requests + 1], so one entry or more");
  }
  const Axis requests{"requests", q_starts->shape[0] - 1};
  check_tensor(
      block_table, device,
      {"block_table", {kInt32, kInt64}, {requests, {"max_pages"}}, Layout::kContiguousRows});
  return requests;
}

inline PagedBatch paged_batch(const DLTensor& q_starts, const DLTensor& block_table) {
  const int entry_words = block_table.dtype.bits / 32;
  return {.q_starts = address_of<int>(q_starts),
          .page_ids = address_of<int>(block_table),
          .table_row_words = stride_of(block_table, 0) * entry_words,
          .table_entry_words = entry_words,
          .requests = static_cast<int>(block_table.shape[0])};
}

// The most keys that a request can have.
inline std::int64_t keys_in_table(const DLTensor& block_table, int page_size) {
  return std::min(block_table.shape[1] * page_size, kMaxRequestKeys);
}

}  // namespace kiln
