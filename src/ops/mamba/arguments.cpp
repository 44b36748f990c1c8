#include "ops/mamba/arguments.h"

#include <cmath>
#include <limits>

#include "descriptor/tensor.h"
#include "descriptor/tensor_check.h"
#include "ops/row_kernel.h"
#include "ops/state_batch.h"
#include "support/error.h"

namespace kiln::mamba {
namespace {

StateBatchTensors batch_tensors(const kiln_mamba_args& args) {
  return {args.x, args.state, args.q_starts, args.state_slots, args.has_state};
}

Axis heads_axis(const Descriptor& descriptor) {
  return {descriptor.version == 1 ? "channels" : "heads", descriptor.heads};
}

void check_token_tensors(const Descriptor& descriptor, const kiln_mamba_args& args, int device) {
  const DLDataType dtype = dtype_of(descriptor.dtype);
  const Axis channels{"channels", descriptor.channels()};
  check_tensor(args.x, device, {"x", {dtype}, {{"tokens"}, channels}, Layout::kVectorRows});
  const Axis tokens{"tokens", args.x->shape[0]};
  check_tensor(args.out, device,
               {"out", {dtype}, {tokens, channels}, Layout::kVectorRows, Access::kWrite});
  const Layout dt_layout = descriptor.version == 1 ? Layout::kVectorRows : Layout::kAnyStrides;
  check_tensor(args.dt, device, {"dt", {dtype}, {tokens, heads_axis(descriptor)}, dt_layout});
  const Axis values{"groups * state_dim", std::int64_t{descriptor.groups} * descriptor.state_dim};
  check_tensor(args.b, device, {"b", {dtype}, {tokens, values}, Layout::kVectorRows});
  check_tensor(args.c, device, {"c", {dtype}, {tokens, values}, Layout::kVectorRows});
  if (descriptor.gate) {
    check_tensor(args.z, device, {"z", {dtype}, {tokens, channels}, Layout::kVectorRows});
  } else {
    check_absent(args.z, "z", "the descriptor has no \"gate\"");
  }
}

void check_weights(const Descriptor& descriptor, const kiln_mamba_args& args, int device) {
  const Axis heads = heads_axis(descriptor);
  const auto check_per_head = [&](const DLTensor* tensor, const char* name) {
    check_tensor(tensor, device, {name, {kFloat32}, {heads}, Layout::kContiguousRows});
  };
  if (descriptor.version == 1) {
    check_tensor(args.a, device, {"a", {kFloat32}, {heads, {"state_dim", descriptor.state_dim}}});
    check_compact_from(*args.a, "a", 0);
  } else {
    check_per_head(args.a, "a");
  }
  if (args.dt_bias != nullptr) check_per_head(args.dt_bias, "dt_bias");
  if (args.skip != nullptr) check_per_head(args.skip, "skip");
  if (descriptor.norm_groups == 0) {
    return check_absent(args.norm_weight, "norm_weight", "the descriptor has no \"norm_groups\"");
  }
  check_tensor(args.norm_weight, device,
               {"norm_weight",
                {dtype_of(descriptor.dtype), kFloat32},
                {{"channels", descriptor.channels()}},
                Layout::kVectorRows});
}

void check_pool(const Descriptor& descriptor, const DLTensor* state, int device) {
  const DLDataType dtype = descriptor.float_state ? kFloat32 : dtype_of(descriptor.dtype);
  const auto check = [&](std::initializer_list<Axis> axes) {
    check_tensor(state, device, {"state", {dtype}, axes, Layout::kAnyStrides, Access::kWrite});
  };
  const Axis state_dim{"state_dim", descriptor.state_dim};
  if (descriptor.version == 1) {
    check({{"slots"}, heads_axis(descriptor), state_dim});
  } else {
    check({{"slots"}, heads_axis(descriptor), {"head_dim", descriptor.head_dim}, state_dim});
  }
  check_compact_from(*state, "state", 1);
}

void check_numbers(const Descriptor& descriptor, const kiln_mamba_args& args) {
  if (!std::isfinite(args.dt_min) || args.dt_min < 0) {
    fail(KILN_INVALID_ARGUMENT, "dt_min is {}; pass 0 or a finite positive number", args.dt_min);
  }
  if (std::isnan(args.dt_max) || (args.dt_max != 0 && args.dt_max < args.dt_min)) {
    fail(KILN_INVALID_ARGUMENT, "dt_max is {}; pass 0 for no limit, or at least dt_min, {}",
         args.dt_max, args.dt_min);
  }
  if (args.max_q_len < 0) {
    fail(KILN_INVALID_ARGUMENT, "max_q_len is {}; pass the longest request's length, or 0",
         args.max_q_len);
  }
  if (descriptor.norm_groups > 0 && (!std::isfinite(args.norm_eps) || args.norm_eps <= 0)) {
    fail(KILN_INVALID_ARGUMENT, "norm_eps is {}; pass the model's, such as 1e-5", args.norm_eps);
  }
}

const float* floats_or_null(const DLTensor* tensor) {
  return tensor != nullptr ? address_of<const float>(*tensor) : nullptr;
}

}  // namespace

Limits validate_arguments(const Descriptor& descriptor, const kiln_mamba_args& args, int device) {
  check_token_tensors(descriptor, args, device);
  check_weights(descriptor, args, device);
  check_pool(descriptor, args.state, device);
  check_numbers(descriptor, args);
  const Limits batch = check_state_batch(batch_tensors(args), device);
  // A block takes a norm's group of a token, or at least 8 channels of a request.
  check_row_count("x", batch.max_tokens, std::max(descriptor.norm_groups, 2));
  check_row_count("the batch", batch.max_requests, descriptor.channels() / 8);
  return batch;
}

Params params_of(const kiln_mamba_args& args) {
  return {.batch = state_batch_of(batch_tensors(args)),
          .x = token_rows_of(args.x),
          .out = token_rows_of(args.out),
          .dt = token_rows_of(args.dt),
          .b = token_rows_of(args.b),
          .c = token_rows_of(args.c),
          .z = token_rows_of(args.z),
          .dt_head_stride = stride_of(*args.dt, 1),
          .a = floats_or_null(args.a),
          .dt_bias = floats_or_null(args.dt_bias),
          .skip = floats_or_null(args.skip),
          .state = address_of(*args.state),
          .slot_stride = stride_of(*args.state, 0),
          .dt_min = args.dt_min,
          .dt_max = args.dt_max == 0 ? std::numeric_limits<float>::infinity() : args.dt_max,
          .norm_weight = weights_of(args.norm_weight),
          .norm_eps = args.norm_eps};
}

}  // namespace kiln::mamba
