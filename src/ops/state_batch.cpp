#include "ops/state_batch.h"

#include <algorithm>
#include <span>

#include "descriptor/tensor.h"
#include "descriptor/tensor_check.h"
#include "support/error.h"

namespace kiln {
namespace {

constexpr DLDataType kBool{kDLBool, 8, 1};
constexpr DLDataType kUint8{kDLUInt, 8, 1};
constexpr std::int64_t kVectorBytes = 16;

std::int64_t count_requests(const StateBatchTensors& tensors) {
  return tensors.q_starts != nullptr ? tensors.q_starts->shape[0] - 1 : tensors.x->shape[0];
}

template <typename T>
const T* data_or_null(const DLTensor* tensor) {
  return tensor != nullptr ? address_of<const T>(*tensor) : nullptr;
}

std::int64_t stride_or_zero(const DLTensor* tensor) {
  return tensor != nullptr ? stride_of(*tensor, 0) : 0;
}

}  // namespace

Limits check_state_batch(const StateBatchTensors& tensors, int device) {
  if (tensors.q_starts != nullptr) {
    check_tensor(tensors.q_starts, device,
                 {"q_starts", {kInt32}, {{"requests + 1"}}, Layout::kContiguousRows});
    if (tensors.q_starts->shape[0] == 0) {
      fail(KILN_INVALID_ARGUMENT, "q_starts is empty; pass one entry more than there are requests");
    }
  }
  const Axis requests{tensors.q_starts != nullptr ? "requests" : "tokens, as q_starts is NULL",
                      count_requests(tensors)};
  if (tensors.state_slots != nullptr) {
    check_tensor(tensors.state_slots, device, {"state_slots", {kInt32}, {requests}});
  } else if (requests.extent > tensors.pool->shape[0]) {
    fail(KILN_INVALID_ARGUMENT,
         "state_slots is NULL, so {} requests need as many slots, but the pool has {}; pass "
         "state_slots, or q_starts if a request has several tokens",
         requests.extent, tensors.pool->shape[0]);
  }
  if (tensors.has_state != nullptr) {
    check_tensor(tensors.has_state, device, {"has_state", {kInt32, kBool, kUint8}, {requests}});
  }
  return {.max_tokens = tensors.x->shape[0], .max_requests = requests.extent};
}

bool is_compact_from(const DLTensor& tensor, int first_axis) {
  std::int64_t compact = 1;
  for (int axis = tensor.ndim - 1; axis >= first_axis; --axis) {
    if (stride_of(tensor, axis) != compact) return false;
    compact *= tensor.shape[axis];
  }
  return true;
}

void check_compact_from(const DLTensor& tensor, const char* name, int first_axis) {
  if (std::ranges::count(std::span(tensor.shape, tensor.ndim), 0) != 0) return;
  if (!is_compact_from(tensor, first_axis)) {
    fail(KILN_INVALID_ARGUMENT, "{} has gaps or is transposed; make {} compact", name,
         first_axis == 0 ? "it" : "each slot");
  }
  const auto address = reinterpret_cast<std::uintptr_t>(address_of(tensor));
  if (address % kVectorBytes != 0) {
    fail(KILN_INVALID_ARGUMENT, "{} starts at address {:#x}; align it to 16 bytes", name, address);
  }
  for (int axis = 0; axis < first_axis; ++axis) {
    const std::int64_t stride = stride_of(tensor, axis);
    if (stride <= 0 || stride * (tensor.dtype.bits / 8) % kVectorBytes != 0) {
      fail(KILN_INVALID_ARGUMENT,
           "{} has stride {} along axis {}; make it a positive multiple of 16 bytes", name, stride,
           axis);
    }
  }
}

StateBatch state_batch_of(const StateBatchTensors& tensors) {
  return {.q_starts = data_or_null<int>(tensors.q_starts),
          .slots = data_or_null<int>(tensors.state_slots),
          .has_state = data_or_null<void>(tensors.has_state),
          .slots_stride = stride_or_zero(tensors.state_slots),
          .has_state_stride = stride_or_zero(tensors.has_state),
          .has_state_bytes = tensors.has_state != nullptr ? tensors.has_state->dtype.bits / 8 : 0,
          .tokens = static_cast<int>(tensors.x->shape[0]),
          .requests = static_cast<int>(count_requests(tensors)),
          .pool_slots = static_cast<int>(tensors.pool->shape[0])};
}

TokenRows token_rows_of(const DLTensor* tensor) {
  if (tensor == nullptr) return {};
  return {address_of<unsigned short>(*tensor), stride_of(*tensor, 0)};
}

Weights weights_of(const DLTensor* tensor) {
  if (tensor == nullptr) return {};
  return {address_of(*tensor), tensor->dtype.bits == 32};
}

}  // namespace kiln
