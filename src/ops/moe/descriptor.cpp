#include "ops/moe/descriptor.h"

#include "descriptor/fields.h"
#include "ops/gemm/shape_fields.h"
#include "ops/route/descriptor.h"

namespace kiln::moe {
namespace {

constexpr Fields::Range kSharedExperts{.min = 0, .max = 8};
constexpr Fields::Range kIntermediateBlocks{.min = 64, .max = 128, .multiple_of = 64};
constexpr Fields::Range kWorkspaceCapsMb{.min = 16, .max = 1 << 20};

gemm::Shape projection(const Descriptor& descriptor, int depth, int outputs) {
  return {.dtype = descriptor.dtype,
          .format = descriptor.weights,
          .experts = descriptor.stored_experts(),
          .depth = depth,
          .outputs = outputs,
          .group_size = descriptor.group_size,
          .bias = descriptor.bias,
          .batch_invariant = descriptor.batch_invariant};
}

void parse_weights(const Fields& fields, Descriptor& descriptor) {
  const gemm::WeightFormat format = gemm::parse_weights(fields, descriptor.dtype);
  descriptor.weights = format;
  descriptor.hidden = gemm::parse_width(fields, "hidden", format);
  descriptor.intermediate = gemm::parse_width(fields, "intermediate", format);
  descriptor.group_size =
      gemm::parse_group_size(fields, format, {descriptor.hidden, descriptor.intermediate});
  descriptor.intermediate_block = fields.integer("intermediate_block", kIntermediateBlocks, 128);
  if (descriptor.intermediate_block != 128 && format != gemm::WeightFormat::kFp8Block) {
    fields.invalid("intermediate_block", R"(leave it out unless "weights" is "fp8_block128")");
  }
}

}  // namespace

gemm::Shape Descriptor::gate_up() const {
  gemm::Shape shape = projection(*this, hidden, intermediate);
  shape.output_block = intermediate_block;
  shape.activation = activation;
  shape.layout = gate_up_layout;
  shape.gathers = true;
  shape.weighs_rows = weight_on_input;
  return shape;
}

gemm::Shape Descriptor::down() const {
  gemm::Shape shape = projection(*this, intermediate, hidden);
  shape.depth_block = intermediate_block;
  // With more slots, the combine needs too many registers to run beside it.
  shape.feeds_combine = slots() <= 9;
  return shape;
}

Descriptor parse_descriptor(const Json& json) {
  const Fields fields(json, "moe descriptor",
                      {"op",
                       "dtype",
                       "experts",
                       "top_k",
                       "hidden",
                       "intermediate",
                       "scoring",
                       "renormalize",
                       "groups",
                       "top_groups",
                       "routed_scale",
                       "local_experts",
                       "shared_experts",
                       "weights",
                       "group_size",
                       "intermediate_block",
                       "activation",
                       "clamp",
                       "alpha",
                       "gate_up_layout",
                       "bias",
                       "weight_on_input",
                       "batch_invariant",
                       "workspace_cap_mb"});
  fields.expect("op", "moe");

  Descriptor descriptor;
  descriptor.routing = route::parse_routing(fields);
  const int experts = descriptor.routing.experts;
  descriptor.local_experts = fields.integer("local_experts", {.max = experts}, experts);
  descriptor.shared_experts = fields.integer("shared_experts", kSharedExperts, 0);
  descriptor.dtype = fields.dtype();
  parse_weights(fields, descriptor);
  descriptor.activation = gemm::parse_activation(fields, gemm::Activation::Kind::kSwiglu);
  descriptor.gate_up_layout = gemm::parse_layout(fields, descriptor.weights, descriptor.activation);
  descriptor.bias = fields.boolean("bias", false);
  descriptor.weight_on_input = fields.boolean("weight_on_input", false);
  descriptor.batch_invariant = fields.boolean("batch_invariant", false);
  descriptor.workspace_cap_mb =
      fields.integer("workspace_cap_mb", kWorkspaceCapsMb, descriptor.workspace_cap_mb);
  return descriptor;
}

Json canonical_json(const Descriptor& descriptor) {
  Json json = route::canonical_json(descriptor.routing);
  json.update(gemm::canonical_fields(descriptor.gate_up()));
  json.update({{"op", "moe"},
               {"hidden", descriptor.hidden},
               {"intermediate", descriptor.intermediate},
               {"local_experts", descriptor.local_experts},
               {"shared_experts", descriptor.shared_experts},
               {"intermediate_block", descriptor.intermediate_block},
               {"weight_on_input", descriptor.weight_on_input},
               {"workspace_cap_mb", descriptor.workspace_cap_mb}});
  return json;
}

}  // namespace kiln::moe
