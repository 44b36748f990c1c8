#include "ops/row_gather/arguments.h"

#include <algorithm>

#include "descriptor/tensor_check.h"
#include "driver/pinned_memory.h"
#include "ops/integer_matrix.h"
#include "ops/row_kernel.h"

namespace kiln::row_gather {
namespace {

constexpr DLDataType kE8m0{kDLFloat8_e8m0fnu, 8, 1};

// Whether it is pinned is for the driver to say, in the operation's context.
void check_on_host_or_gpu(const DLTensor* tensor, int device, const TensorRule& rule) {
  if (tensor == nullptr || !is_on_cpu(*tensor)) return check_tensor(tensor, device, rule);
  DLTensor mapped = *tensor;
  mapped.device = {kDLCUDA, device};
  check_tensor(&mapped, device, rule);
}

void check_scales(const Descriptor& descriptor, const kiln_row_gather_args& args, int device) {
  const DLTensor* scales = args.table_scale;
  if (!descriptor.is_fp8()) return check_absent(scales, "table_scale", "the table is not FP8");
  if (scales == nullptr || scales->ndim < 2) {
    if (scales != nullptr && scales->ndim == 1 && scales->shape != nullptr &&
        scales->shape[0] > 1) {
      fail(KILN_INVALID_ARGUMENT, "table_scale has shape [{}]; pass [1], or [rows, blocks]",
           scales->shape[0]);
    }
    return check_scale(scales, device, "table_scale");
  }
  check_on_host_or_gpu(scales, device,
                       {"table_scale",
                        {kE8m0, kFloat32, dtype_of(descriptor.dtype)},
                        {{"rows", args.table->shape[0]}, {"blocks"}}});
  const std::int64_t blocks = scales->shape[1];
  if (blocks == 0 || descriptor.row_chunks() % blocks != 0) {
    fail(KILN_INVALID_ARGUMENT,
         "table_scale has {} blocks for each row; pass a divisor of head_dim / 16, which is {}",
         blocks, descriptor.row_chunks());
  }
}

void check_indices(const kiln_row_gather_args& args, Axis tokens, Axis heads, int device) {
  check_tensor(args.indices, device, {"indices", {kInt32, kInt64}, {tokens, heads}});
  constexpr const char* kReason = "the descriptor has no ngram";
  check_absent(args.token_ids, "token_ids", kReason);
  check_absent(args.history, "history", kReason);
  check_absent(args.q_starts, "q_starts", kReason);
  check_absent(args.multipliers, "multipliers", kReason);
  check_absent(args.head_sizes, "head_sizes", kReason);
  check_absent(args.head_offsets, "head_offsets", kReason);
}

std::int64_t count_requests(const kiln_row_gather_args& args) {
  return args.q_starts != nullptr ? args.q_starts->shape[0] - 1 : args.out->shape[0];
}

void check_ngrams(const kiln_row_gather_args& args, Axis tokens, Axis heads, int ngram,
                  int device) {
  check_absent(args.indices, "indices", "the descriptor has an ngram, so it hashes token_ids");
  check_tensor(args.token_ids, device, {"token_ids", {kInt32, kInt64}, {tokens}});
  if (args.q_starts != nullptr) {
    check_tensor(args.q_starts, device,
                 {"q_starts", {kInt32}, {{"requests + 1"}}, Layout::kContiguousRows});
    if (args.q_starts->shape[0] == 0) {
      fail(KILN_INVALID_ARGUMENT, "q_starts is empty; pass one entry more than there are requests");
    }
  }
  if (args.history != nullptr) {
    const Axis requests{args.q_starts != nullptr ? "requests" : "tokens, as q_starts is NULL",
                        count_requests(args)};
    check_tensor(args.history, device,
                 {"history", {kInt32, kInt64}, {requests, {"ngram - 1", ngram - 1}}});
  }
  const auto check_constants = [&](const DLTensor* tensor, const char* name, Axis axis) {
    check_tensor(tensor, device, {name, {kInt64}, {axis}, Layout::kContiguousRows});
  };
  check_constants(args.multipliers, "multipliers", {"ngram", ngram});
  check_constants(args.head_sizes, "head_sizes", heads);
  check_constants(args.head_offsets, "head_offsets", heads);
}

// As the GPU sees it. A fault would cost the process its context, so both ends are checked.
const char* device_address_of(const DLTensor& matrix, const char* name) {
  const char* const first = address_of<const char>(matrix);
  if (!is_on_cpu(matrix) || matrix.shape[0] == 0) return first;
  std::int64_t lowest = 0;
  std::int64_t highest = 0;
  for (int axis = 0; axis < 2; ++axis) {
    const std::int64_t reach = (matrix.shape[axis] - 1) * stride_of(matrix, axis);
    (reach < 0 ? lowest : highest) += reach * (matrix.dtype.bits / 8);
  }
  const char* const low = mapped_address(first + lowest);
  if (low == nullptr || mapped_address(first + highest) != low + (highest - lowest)) {
    fail(KILN_INVALID_ARGUMENT,
         "{} is in host memory that is not all pinned; allocate it with cudaHostAlloc or "
         "pin_memory=True, or pin it with cudaHostRegister",
         name);
  }
  return low - lowest;
}

Scales scales_of(const Descriptor& descriptor, const DLTensor* tensor) {
  Scales scales{.type = ScaleType::kValue, .value = 1, .block_chunks = descriptor.row_chunks()};
  if (tensor == nullptr) return scales;
  if (tensor->ndim < 2 && is_on_cpu(*tensor)) {
    scales.value = *address_of<const float>(*tensor);
    return scales;
  }
  scales.type = tensor->dtype.bits == 8    ? ScaleType::kE8m0
                : tensor->dtype.bits == 16 ? ScaleType::kElement
                                           : ScaleType::kFloat;
  scales.data = device_address_of(*tensor, "table_scale");
  if (tensor->ndim == 2) {
    scales.row_stride = stride_of(*tensor, 0);
    scales.block_stride = stride_of(*tensor, 1);
    scales.block_chunks /= static_cast<int>(tensor->shape[1]);
  }
  return scales;
}

Ngrams ngrams_of(const kiln_row_gather_args& args) {
  if (args.token_ids == nullptr) return {};
  const auto requests = static_cast<int>(count_requests(args));
  return {
      .batch = {.q_starts = args.q_starts != nullptr ? address_of<int>(*args.q_starts) : nullptr,
                .tokens = static_cast<int>(args.out->shape[0]),
                .requests = requests,
                .pool_slots = requests},
      .token_ids = integer_matrix_of(args.token_ids),
      .history = integer_matrix_of(args.history),
      .multipliers = address_of<long long>(*args.multipliers),
      .head_sizes = address_of<long long>(*args.head_sizes),
      .head_offsets = address_of<long long>(*args.head_offsets),
      .pad_token = args.pad_token,
      .stop_at_pad = args.stop_at_pad != 0};
}

}  // namespace

Limits validate_arguments(const Descriptor& descriptor, const kiln_row_gather_args& args,
                          int device) {
  const Axis heads{"heads", descriptor.heads};
  const Axis head_dim{"head_dim", descriptor.head_dim};
  check_tensor(args.out, device,
               {"out",
                {dtype_of(descriptor.dtype)},
                {{"tokens"}, heads, head_dim},
                Layout::kVectorRows,
                Access::kWrite});
  const Axis tokens{"tokens", args.out->shape[0]};
  check_row_count("out", tokens.extent, heads.extent * ceil_div(descriptor.row_chunks(), 32));
  check_on_host_or_gpu(args.table, device,
                       {"table",
                        {dtype_of(descriptor.table_format, descriptor.dtype)},
                        {{"rows"}, head_dim},
                        Layout::kVectorRows});
  check_scales(descriptor, args, device);
  if (descriptor.ngram == 0) {
    check_indices(args, tokens, heads, device);
  } else {
    check_ngrams(args, tokens, heads, descriptor.ngram, device);
  }
  if (args.first_row < 0) {
    fail(KILN_INVALID_ARGUMENT, "first_row is {}; pass 0 or more", args.first_row);
  }
  return {.max_tokens = tokens.extent};
}

Params params_of(const Descriptor& descriptor, const kiln_row_gather_args& args) {
  return {.out = address_of<unsigned short>(*args.out),
          .token_stride = stride_of(*args.out, 0),
          .head_stride = stride_of(*args.out, 1),
          .table = device_address_of(*args.table, "table"),
          .row_bytes = stride_of(*args.table, 0) * (args.table->dtype.bits / 8),
          .scales = scales_of(descriptor, args.table_scale),
          .indices = integer_matrix_of(args.indices),
          .ngrams = ngrams_of(args),
          .first_row = args.first_row,
          .rows = static_cast<int>(args.table->shape[0]),
          .tokens = static_cast<int>(args.out->shape[0])};
}

}  // namespace kiln::row_gather
