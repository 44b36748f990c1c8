#include "ops/residual/common.h"

#include "ops/resources.h"

namespace kiln::residual {
namespace {

constexpr int kChunkElements = 8;
constexpr int kMaxThreads = 1024;
constexpr std::int64_t kMaxTokens = std::int64_t{1} << 24;

}  // namespace

RowFormat parse_row_format(const Fields& fields) {
  const int hidden = fields.integer("hidden", {.max = 1 << 20});
  if (hidden % 64 != 0 || hidden > 16384) {
    fields.unsupported("hidden", "give a multiple of 64 up to 16384");
  }
  return {.dtype = fields.dtype(),
          .hidden = hidden,
          .norm_eps = fields.number("norm_eps", 1e-30, 1, 1e-6)};
}

Json canonical_json(const char* op, const RowFormat& format) {
  return {{"op", op},
          {"dtype", name_of(format.dtype)},
          {"hidden", format.hidden},
          {"norm_eps", format.norm_eps}};
}

RowChecker::RowChecker(const RowFormat& format, const DLTensor* first, int device)
    : dtype_(dtype_of(format.dtype)), hidden_{"hidden", format.hidden}, device_(device) {
  if (first != nullptr && first->ndim > 0 && first->shape != nullptr) {
    tokens_.extent = first->shape[0];
  }
}

void RowChecker::token_rows(const DLTensor* tensor, const char* name, Access access) const {
  check_tensor(tensor, device_, {name, {dtype_}, {tokens_, hidden_}, Layout::kVectorRows, access});
}

void RowChecker::token_rows(const DLTensor* tensor, const char* name, Axis rows,
                            Access access) const {
  check_tensor(tensor, device_,
               {name, {dtype_}, {tokens_, rows, hidden_}, Layout::kVectorRows, access});
}

void RowChecker::norm_weight(const DLTensor* tensor) const {
  if (tensor == nullptr) return;
  check_tensor(tensor, device_, {"norm_weight", {dtype_}, {hidden_}, Layout::kVectorRows});
}

Limits RowChecker::limits() const {
  if (tokens_.extent > kMaxTokens) {
    fail(KILN_INVALID_ARGUMENT, "the batch has {} tokens; split it into runs of at most {}",
         tokens_.extent, kMaxTokens);
  }
  return {.max_tokens = tokens_.extent, .max_requests = 0};
}

std::vector<Bucket> token_buckets() {
  return {{"t16", {{"tokens", 4}}}, {"t256", {{"tokens", 128}}}, {"large", {{"tokens", 2048}}}};
}

TokenBucket token_bucket_for(const Limits& batch) {
  if (batch.max_tokens <= 16) return kTokens16;
  return batch.max_tokens <= 256 ? kTokens256 : kManyTokens;
}

int threads_for_row(int hidden, int lane_chunks, int blocks) {
  const int threads = round_up(ceil_div(hidden, kChunkElements * lane_chunks * blocks), 32);
  if (threads > kMaxThreads) {
    fail(KILN_INVALID_ARGUMENT,
         "the config is illegal: a block would have {} threads; raise lane_chunks", threads);
  }
  return threads;
}

int lane_chunks_for_row(int hidden, int threads) {
  return ceil_div(hidden, kChunkElements * threads);
}

}  // namespace kiln::residual
