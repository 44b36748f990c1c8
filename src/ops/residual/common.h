// What the families of kiln/residual.h share on the host.
#pragma once

#include <cstdint>

#include "descriptor/fields.h"
#include "descriptor/tensor.h"
#include "descriptor/tensor_check.h"
#include "ops/operation.h"
#include "residual/rows.h"

namespace kiln::residual {

// The fields that all their descriptors have.
struct RowFormat {
  ElementType dtype = ElementType::kBf16;
  int hidden = 0;
  double norm_eps = 0;
};

RowFormat parse_row_format(const Fields& fields);
Json canonical_json(const char* op, const RowFormat& format);

// Checks the tensors of one run, whose axes are `tokens`, `hidden` and perhaps one between them.
class RowChecker {
 public:
  // `first` gives the count of tokens. It is checked like any other tensor afterwards.
  RowChecker(const RowFormat& format, const DLTensor* first, int device);

  void token_rows(const DLTensor* tensor, const char* name, Access access) const;
  void token_rows(const DLTensor* tensor, const char* name, Axis rows, Access access) const;
  void norm_weight(const DLTensor* tensor) const;

  [[nodiscard]] Axis tokens() const { return tokens_; }
  [[nodiscard]] Axis hidden() const { return hidden_; }

  // Throws if the tokens are more than the kernels' grids can hold.
  [[nodiscard]] Limits limits() const;

 private:
  DLDataType dtype_;
  Axis tokens_{"tokens"};
  Axis hidden_;
  int device_;
};

template <typename T = unsigned short>
T* data_or_null(const DLTensor* tensor) {
  return tensor == nullptr ? nullptr : address_of<T>(*tensor);
}

template <typename T = unsigned short>
Rows<T> rows_of(const DLTensor* tensor) {
  if (tensor == nullptr) return {};
  return {address_of<T>(*tensor), stride_of(*tensor, 0),
          tensor->ndim > 1 ? stride_of(*tensor, 1) : 0};
}

// A few tokens wait on latency, and want their work spread over the SMs. Many want bandwidth.
enum TokenBucket : std::uint8_t { kTokens16, kTokens256, kManyTokens };

std::vector<Bucket> token_buckets();
TokenBucket token_bucket_for(const Limits& batch);

// Of a block that takes `lane_chunks` 16-byte chunks of a row in each thread, where `blocks` share
// the row. Throws if no block can be that large.
int threads_for_row(int hidden, int lane_chunks, int blocks = 1);

// The fewest chunks a thread with which `threads` threads cover a row.
int lane_chunks_for_row(int hidden, int threads);

}  // namespace kiln::residual
