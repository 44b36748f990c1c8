#include "ops/dense_gemm/arguments.h"

#include "dense_gemm/params.h"
#include "descriptor/tensor.h"
#include "descriptor/tensor_check.h"
#include "ops/gemm/weights_check.h"
#include "ops/resources.h"

namespace kiln::dense_gemm {
namespace {

Axis input_blocks(const gemm::Shape& shape) {
  return {"blocks of inputs", ceil_div(shape.depth, kScaleBlock)};
}

void check_weights(const Descriptor& descriptor, const kiln_gemm_args& args, int device) {
  const gemm::Shape& shape = descriptor.shape;
  const DLDataType element = dtype_of(shape.dtype);
  const char* stacked = descriptor.router_outputs > 0 ? "outputs + router_outputs" : "outputs";
  const Axis rows{shape.activation.gated() ? "2 * outputs" : stacked, shape.weight_rows()};
  check_tensor(args.weight, device,
               {"weight",
                {shape.is_fp8() ? kFloat8E4m3 : element},
                {rows, {"inputs", shape.depth}},
                Layout::kVectorRows});
  if (!shape.bias) {
    check_absent(args.bias, "bias", R"(the descriptor lacks "bias": true)");
  } else if (args.bias != nullptr) {
    check_tensor(args.bias, device, {"bias", {element}, {rows}, Layout::kContiguousRows});
  }
  if (!shape.is_fp8()) {
    check_absent(args.weight_scales, "weight_scales", "the descriptor's weights are not quantised");
    return;
  }
  const int row_blocks = (shape.activation.gated() ? 2 : 1) * ceil_div(shape.outputs, kScaleBlock);
  const Axis columns = input_blocks(shape);
  check_tensor(args.weight_scales, device,
               {"weight_scales",
                {kFloat32},
                {{"blocks of N", row_blocks}, columns},
                Layout::kContiguousRows});
  if (stride_of(*args.weight_scales, 0) != columns.extent) {
    fail(KILN_INVALID_ARGUMENT, "weight_scales has stride {} along blocks of N; make it {}",
         stride_of(*args.weight_scales, 0), columns.extent);
  }
}

void check_results(const Descriptor& descriptor, const kiln_gemm_args& args, int device,
                   const Axis& tokens) {
  const DLDataType dtype = descriptor.float_out ? kFloat32 : dtype_of(descriptor.shape.dtype);
  const Axis outputs{"outputs", descriptor.outputs()};
  check_tensor(args.out, device,
               {"out", {dtype}, {tokens, outputs}, Layout::kVectorRows, Access::kWrite});
  if (tokens.extent > 0 && address_of(*args.out) == address_of(*args.x)) {
    fail(KILN_INVALID_ARGUMENT, "out is x, which other tiles still read; give it its own memory");
  }
  if (!descriptor.residual) {
    check_absent(args.residual, "residual", R"(the descriptor lacks "residual": true)");
  } else if (args.residual != nullptr) {
    check_tensor(args.residual, device,
                 {"residual", {dtype}, {tokens, outputs}, Layout::kVectorRows});
  }
  if (descriptor.router_outputs == 0) {
    check_absent(args.router_logits, "router_logits", R"(the descriptor lacks "router_outputs")");
    return;
  }
  check_tensor(args.router_logits, device,
               {"router_logits",
                {kFloat32},
                {tokens, {"router_outputs", descriptor.router_outputs}},
                Layout::kVectorRows,
                Access::kWrite});
}

}  // namespace

Limits validate_arguments(const Descriptor& descriptor, const kiln_gemm_args& args, int device) {
  const gemm::Shape& shape = descriptor.shape;
  check_tensor(args.x, device,
               {"x",
                {descriptor.fp8_x ? kFloat8E4m3 : dtype_of(shape.dtype)},
                {{"tokens"}, {"inputs", shape.depth}},
                Layout::kVectorRows});
  gemm::check_row_stride(*args.x, 0, "x");
  const Axis tokens{"tokens", args.x->shape[0]};
  // So that the smallest tiles, each with a cluster of 8, can still be numbered in 31 bits.
  const std::int64_t most_tokens = (std::int64_t{1} << 33) / std::max(shape.outputs, 64);
  if (tokens.extent > most_tokens) {
    fail(KILN_INVALID_ARGUMENT, "x has {} tokens; split it into runs of at most {}", tokens.extent,
         most_tokens);
  }
  if (descriptor.fp8_x) {
    check_tensor(args.x_scales, device, {"x_scales", {kFloat32}, {tokens, input_blocks(shape)}});
  } else {
    check_absent(args.x_scales, "x_scales", R"(the descriptor lacks "x_dtype": "fp8_e4m3")");
  }
  check_weights(descriptor, args, device);
  check_results(descriptor, args, device, tokens);
  return {.max_tokens = tokens.extent, .max_requests = 0};
}

}  // namespace kiln::dense_gemm
