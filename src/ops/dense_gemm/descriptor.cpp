#include "ops/dense_gemm/descriptor.h"

#include <algorithm>

#include "descriptor/fields.h"
#include "ops/gemm/shape_fields.h"
#include "ops/resources.h"

namespace kiln::dense_gemm {
namespace {

constexpr int kMaxOutputs = 1 << 20;
constexpr int kMaxPieces = 8;  // a cluster's blocks

// Pieces cost a large batch a second set of accumulators, so only weights that could not otherwise
// occupy the GPU are cut.
int default_split(const gemm::Shape& shape) {
  constexpr int kWantedRows = 4096;
  constexpr int kLeastPieceDepth = 1024;
  if (shape.weight_rows() >= 2048) return 1;
  return std::clamp(std::min(kWantedRows / shape.weight_rows(), shape.depth / kLeastPieceDepth), 1,
                    kMaxPieces);
}

void check_router(const Descriptor& descriptor, const Fields& fields) {
  if (descriptor.router_outputs == 0) return;
  if (descriptor.shape.activation.kind != gemm::Activation::Kind::kNone) {
    fields.invalid("activation", R"(leave it out, or leave out "router_outputs")");
  }
  if (descriptor.residual) {
    fields.invalid("residual", R"(leave it out, or leave out "router_outputs")");
  }
  if (descriptor.float_out) {
    fields.invalid("router_outputs", R"(with a float32 "out_dtype", count them in "outputs")");
  }
}

}  // namespace

int Descriptor::piece_depth() const {
  const int depth = round_up(ceil_div(shape.depth, split_k), kPieceGrain);
  return std::min(depth, shape.depth);
}

int Descriptor::pieces() const { return ceil_div(shape.depth, piece_depth()); }

Descriptor parse_descriptor(const Json& json) {
  const Fields fields(json, "gemm descriptor",
                      {"op", "dtype", "inputs", "outputs", "router_outputs", "weights", "x_dtype",
                       "out_dtype", "activation", "clamp", "alpha", "gate_up_layout", "bias",
                       "residual", "split_k", "batch_invariant"});
  fields.expect("op", "gemm");

  Descriptor descriptor;
  gemm::Shape& shape = descriptor.shape;
  shape.experts = 1;
  shape.dtype = fields.dtype();
  const std::string_view dtype = name_of(shape.dtype);
  const std::string weights =
      fields.choice("weights", {dtype, "fp8_block128"},
                    {"bf16", "fp16", "fp8_tensor", "fp8_channel", "fp8_e4m3", "mxfp4", "nvfp4",
                     "int4", "int8", "gptq", "awq"});
  if (weights != dtype) shape.format = gemm::WeightFormat::kFp8Block;
  shape.depth = gemm::parse_width(fields, "inputs", shape.format);
  descriptor.router_outputs = fields.integer("router_outputs", {.min = 0, .max = kMaxOutputs}, 0);
  shape.outputs = fields.integer("outputs", {.max = kMaxOutputs}) + descriptor.router_outputs;
  if (shape.outputs % 8 != 0 || descriptor.router_outputs % 8 != 0) {
    fields.unsupported(descriptor.router_outputs % 8 != 0 ? "router_outputs" : "outputs",
                       "pad the weight's rows to a multiple of 8");
  }
  shape.activation = gemm::parse_activation(fields, gemm::Activation::Kind::kNone);
  shape.layout = gemm::parse_layout(fields, shape.format, shape.activation);
  shape.bias = fields.boolean("bias", false);
  // Every row is invariant, whether or not that is asked for.
  static_cast<void>(fields.boolean("batch_invariant", true));
  shape.batch_invariant = true;

  descriptor.fp8_x =
      fields.format("x_dtype", shape.dtype, {Format::kElement, Format::kE4m3}) == Format::kE4m3;
  if (descriptor.fp8_x && !shape.is_fp8()) {
    fields.unsupported("x_dtype", R"(give "dtype"'s, or set "weights" to "fp8_block128")");
  }
  descriptor.float_out = fields.choice("out_dtype", {dtype, "fp32"},
                                       {"bf16", "fp16", "fp8_e4m3", "fp8_e5m2"}) != dtype;
  descriptor.residual = fields.boolean("residual", false);
  descriptor.split_k = fields.integer("split_k", {.max = kMaxPieces}, default_split(shape));
  check_router(descriptor, fields);
  return descriptor;
}

Json canonical_json(const Descriptor& descriptor) {
  const gemm::Shape& shape = descriptor.shape;
  Json json = gemm::canonical_fields(shape);
  json.erase("group_size");
  json.update(
      {{"op", "gemm"},
       {"inputs", shape.depth},
       {"outputs", descriptor.outputs()},
       {"router_outputs", descriptor.router_outputs},
       {"x_dtype", name_of(descriptor.fp8_x ? Format::kE4m3 : Format::kElement, shape.dtype)},
       {"out_dtype", descriptor.float_out ? "fp32" : name_of(shape.dtype)},
       {"residual", descriptor.residual},
       {"split_k", descriptor.split_k}});
  return json;
}

}  // namespace kiln::dense_gemm
