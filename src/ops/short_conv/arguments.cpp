#include "ops/short_conv/arguments.h"

#include "descriptor/tensor.h"
#include "descriptor/tensor_check.h"
#include "ops/row_kernel.h"
#include "ops/state_batch.h"
#include "support/error.h"

namespace kiln::short_conv {
namespace {

StateBatchTensors batch_tensors(const kiln_short_conv_args& args) {
  return {args.x, args.conv_state, args.q_starts, args.state_slots, args.has_state};
}

void check_state_layout(const DLTensor& state, int device) {
  if (state.shape[0] == 0) return;
  if (is_compact_from(state, 1)) return check_compact_from(state, "conv_state", 1);
  if (stride_of(state, 1) != 1) {
    fail(KILN_INVALID_ARGUMENT,
         "conv_state has stride {} along channels and {} along taps; make each slot compact, or "
         "its channels contiguous",
         stride_of(state, 1), stride_of(state, 2));
  }
  std::int64_t shape[] = {state.shape[0], state.shape[2], state.shape[1]};
  std::int64_t strides[] = {stride_of(state, 0), stride_of(state, 2), 1};
  DLTensor transposed = state;
  transposed.shape = shape;
  transposed.strides = strides;
  check_tensor(
      &transposed, device,
      {"conv_state", {state.dtype}, {{"slots"}, {"taps"}, {"channels"}}, Layout::kVectorRows});
}

}  // namespace

Limits validate_arguments(const Descriptor& descriptor, const kiln_short_conv_args& args,
                          int device) {
  const DLDataType dtype = dtype_of(descriptor.dtype);
  const Axis channels{"channels", descriptor.channels};
  check_tensor(args.x, device, {"x", {dtype}, {{"tokens"}, channels}, Layout::kVectorRows});
  const Axis tokens{"tokens", args.x->shape[0]};
  check_tensor(args.out, device,
               {"out", {dtype}, {tokens, channels}, Layout::kVectorRows, Access::kWrite});
  if (args.q_starts != nullptr && tokens.extent > 0 &&
      address_of(*args.out) == address_of(*args.x)) {
    fail(KILN_INVALID_ARGUMENT, "out is x, which only a run without q_starts allows; pass another");
  }

  check_tensor(args.conv_weight, device,
               {"conv_weight", {dtype, kFloat32}, {channels, {"taps", descriptor.taps}}});
  check_compact_from(*args.conv_weight, "conv_weight", 0);
  if (args.conv_bias != nullptr) {
    check_tensor(args.conv_bias, device,
                 {"conv_bias", {dtype, kFloat32}, {channels}, Layout::kVectorRows});
  }
  check_tensor(args.conv_state, device,
               {"conv_state",
                {dtype},
                {{"slots"}, channels, {"taps - 1", descriptor.taps - 1}},
                Layout::kAnyStrides,
                Access::kWrite});
  check_state_layout(*args.conv_state, device);

  const Limits batch = check_state_batch(batch_tensors(args), device);
  // Tokens and requests both take blocks, each of at least 256 channels.
  const int blocks_across = 2 * ceil_div(descriptor.channels, 256);
  check_row_count("x", std::max(batch.max_tokens, batch.max_requests), blocks_across);
  return batch;
}

Params params_of(const kiln_short_conv_args& args) {
  const DLTensor& state = *args.conv_state;
  return {.batch = state_batch_of(batch_tensors(args)),
          .x = token_rows_of(args.x),
          .out = token_rows_of(args.out),
          .weight = weights_of(args.conv_weight),
          .bias = weights_of(args.conv_bias),
          .state = address_of<unsigned short>(state),
          .slot_stride = stride_of(state, 0),
          .tap_stride = is_compact_from(state, 1) ? 0 : stride_of(state, 2)};
}

}  // namespace kiln::short_conv
