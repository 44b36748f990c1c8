#include "ops/moe/arguments.h"

#include <kiln/moe.h>

#include <catch2/catch_test_macros.hpp>

#include "ops/gemm/repack.h"
#include "ops/grouped_gemm/arguments.h"
#include "ops/route/arguments.h"
#include "tests/host/fake_tensors.h"
#include "tests/support/allocations.h"
#include "tests/support/refusal.h"

namespace kiln::test {
namespace {

using fake::kDevice;
using fake::Tensors;

struct MoeArguments : Tensors {
  moe::Descriptor descriptor{.routing = {.experts = 6, .top_k = 2},
                             .local_experts = 6,
                             .hidden = 40,
                             .intermediate = 24,
                             .activation = {.kind = gemm::Activation::Kind::kSwiglu}};
  kiln_moe_args args{.x = bf16({5, 40}),
                     .out = bf16({5, 40}),
                     .gate_up = {.values = bf16({6, 48, 40})},
                     .down = {.values = bf16({6, 40, 24})},
                     .router_logits = make(kFloat32, {5, 6})};

  Limits validate() { return moe::validate_arguments(descriptor, args, kDevice); }

  template <typename T>
  Limits with(T kiln_moe_args::* field, std::type_identity_t<T> value) {
    kiln_moe_args changed = args;
    changed.*field = value;
    return moe::validate_arguments(descriptor, changed, kDevice);
  }
};

using Moe = kiln_moe_args;

}  // namespace

TEST_CASE_METHOD(MoeArguments, "good MoE arguments cost no allocation", "[arguments]") {
  const std::size_t before = allocation_count();
  const Limits batch = validate();
  const std::size_t after = allocation_count();
  CHECK(after == before);
  CHECK(batch.max_tokens == 5);
  CHECK(batch.max_requests == 0);
  CHECK_NOTHROW(with(&Moe::out, args.x));
  CHECK_NOTHROW(with(&Moe::router_logits, make(kFloat16, {5, 6}, {0, 3})));
}

TEST_CASE_METHOD(MoeArguments, "routing is logits, or else ids with weights", "[arguments]") {
  CHECK_REFUSED(with(&Moe::router_logits, nullptr), invalid("router_logits, or expert_ids"));
  CHECK_REFUSED(with(&Moe::router_logits, make(kFloat32, {5, 7})), invalid("experts = 6"));
  args.expert_ids = make(kInt64, {5, 2}, {1, 5});
  CHECK_REFUSED(validate(), invalid("expert_ids is set"));
  args.router_logits = nullptr;
  CHECK_REFUSED(validate(), invalid("expert_weights is NULL"));
  args.expert_weights = bf16({5, 2});
  CHECK(validate().max_tokens == 5);
  CHECK_REFUSED(with(&Moe::expert_ids, make(kFloat32, {5, 2})), invalid("int32 or int64"));
  CHECK_REFUSED(with(&Moe::expert_weights, bf16({5, 3})), invalid("top_k = 2"));
}

TEST_CASE_METHOD(MoeArguments, "wrong MoE tensors are named", "[arguments]") {
  CHECK_REFUSED(with(&Moe::x, bf16({5, 48})), invalid("x has shape", "hidden = 40"));
  CHECK_REFUSED(with(&Moe::x, bf16({1 << 30, 40})),
                invalid("2 experts for each", "at most 1073217535"));
  CHECK_REFUSED(with(&Moe::x, bf16({5, 40}, {1L << 31, 1})), invalid("token stride", "2^31"));
  CHECK_REFUSED(with(&Moe::out, bf16({5, 40}, {8, 1})), invalid("out overlaps"));
  CHECK_REFUSED(with(&Moe::gate_up, {bf16({6, 24, 40})}), invalid("gate_up.values", "= 48"));
  CHECK_REFUSED(with(&Moe::down, {bf16({6, 40, 24}, {960, 1, 40})}), invalid("down.values"));
  CHECK_REFUSED(with(&Moe::down, {.values = args.down.values, .bias = args.x}),
                invalid("down.bias is set"));
  CHECK_REFUSED(with(&Moe::router_bias, make(kFloat32, {5})), invalid("router_bias", "= 6"));
  CHECK_REFUSED(with(&Moe::shared_weights, bf16({5, 1})), invalid("shared_weights is set"));
}

TEST_CASE_METHOD(MoeArguments, "a rank holds its own experts and the shared ones", "[arguments]") {
  descriptor.local_experts = 4;
  CHECK_REFUSED(validate(), invalid("gate_up.values", "experts = 4"));
  descriptor.shared_experts = 2;
  CHECK_REFUSED(validate(), invalid("expert_map is NULL", "int32 [experts = 6]"));
  args.expert_map = make(kInt32, {6});
  CHECK_NOTHROW(with(&Moe::shared_weights, make(kFloat32, {5, 1})));
  CHECK_REFUSED(with(&Moe::shared_weights, bf16({5, 2})), invalid("shared_weights", "= 1"));
}

TEST_CASE_METHOD(MoeArguments, "FP8 scales are refused with the expected shape", "[arguments]") {
  descriptor.hidden = 272;
  descriptor.intermediate = 192;
  descriptor.weights = gemm::WeightFormat::kFp8Block;
  args.x = args.out = bf16({5, 272});
  args.gate_up = {make(kFloat8E4m3, {6, 384, 272}), make(kFloat32, {6, 3, 3})};
  args.down = {make(kFloat8E4m3, {6, 272, 192}), make(kFloat32, {6, 3, 2})};
  CHECK_REFUSED(validate(), invalid("gate_up.scales", "blocks of N = 4, blocks of K = 3"));
  args.gate_up.scales = make(kFloat32, {6, 4, 3}, {16, 4, 1});
  CHECK_REFUSED(validate(), invalid("gate_up.scales has stride 4", "make it 3"));
  args.gate_up.scales = make(kFloat32, {6, 4, 3}, {13, 3, 1});
  const std::size_t before = allocation_count();
  validate();
  const std::size_t after = allocation_count();
  CHECK(after == before);

  descriptor.intermediate_block = 64;
  args.gate_up.scales = make(kFloat32, {6, 6, 3});
  CHECK_REFUSED(validate(), invalid("down.scales", "blocks of N = 3, blocks of K = 3"));
  descriptor.weights = gemm::WeightFormat::kFp8Channel;
  CHECK_REFUSED(validate(), invalid("gate_up.scales", "2 * intermediate = 384"));
  descriptor.weights = gemm::WeightFormat::kFp8Tensor;
  args.gate_up.scales = args.down.scales = make(kFloat32, {6, 2});
  args.gate_up.input_scales = make(kFloat32, {});
  CHECK_REFUSED(validate(), invalid("down.scales", "matrices = 1"));
}

TEST_CASE_METHOD(MoeArguments, "4-bit weights must come packed and aligned", "[arguments]") {
  descriptor.hidden = descriptor.intermediate = 64;
  descriptor.weights = gemm::WeightFormat::kMxfp4;
  args.x = args.out = bf16({5, 64});
  const auto packed = [&](const gemm::Shape& shape, std::int64_t gap) {
    const auto bytes = static_cast<std::int64_t>(gemm::packed_expert_bytes(shape));
    DLTensor* tensor = make({kDLUInt, 8, 1}, {6, bytes}, {bytes + gap, 1});
    tensor->byte_offset = -reinterpret_cast<std::uintptr_t>(tensor->data) % 256;
    return tensor;
  };
  args.gate_up = {packed(descriptor.gate_up(), 256)};
  args.down = {packed(descriptor.down(), 0)};
  CHECK(validate().max_tokens == 5);
  CHECK_REFUSED(with(&Moe::down, {packed(descriptor.down(), 16)}), invalid("multiples of 256"));
  CHECK_REFUSED(with(&Moe::down, {make({kDLUInt, 8, 1}, {6, 64, 32})}),
                invalid("kiln_repack_size"));
  CHECK_REFUSED(with(&Moe::down, {args.down.values, args.x}),
                invalid("down.scales is set", "kiln_repack_run"));
}

TEST_CASE_METHOD(Tensors, "route writes top_k ids and float32 weights", "[arguments]") {
  kiln_route_args args{.router_logits = bf16({5, 6}),
                       .expert_ids = make(kInt64, {5, 2}, {1, 5}),
                       .expert_weights = make(kFloat32, {5, 2})};
  const auto validate = [&] {
    return route::validate_arguments({.experts = 6, .top_k = 2}, args, kDevice);
  };
  CHECK(validate().max_tokens == 5);
  args.expert_weights = bf16({5, 2});
  CHECK_REFUSED(validate(), invalid("expert_weights", "float32"));
  args.expert_ids = make(kInt32, {5, 3});
  CHECK_REFUSED(validate(), invalid("expert_ids", "top_k = 2"));
}

TEST_CASE_METHOD(Tensors, "grouped_gemm takes starts, or counts and even rows", "[arguments]") {
  grouped_gemm::Descriptor descriptor{.shape = {.experts = 3, .depth = 16, .outputs = 8}};
  kiln_grouped_gemm_args args{.x = bf16({7, 16}),
                              .out = bf16({7, 8}),
                              .weights = {bf16({3, 8, 16})},
                              .row_starts = make(kInt32, {3})};
  const auto validate = [&] { return grouped_gemm::validate_arguments(descriptor, args, kDevice); };
  CHECK_REFUSED(validate(), invalid("row_starts", "experts + 1 = 4"));
  args.row_starts = make(kInt32, {4});
  CHECK(validate().max_tokens == 7);

  descriptor.masked = true;
  args.x = bf16({3, 5, 16}, {96, 16, 1});
  args.out = bf16({3, 5, 8});
  CHECK_REFUSED(validate(), invalid("x has stride 96", "make it 80"));
  args.x = bf16({3, 5, 16}, {120, 24, 1});
  args.row_counts = make(kInt32, {3});
  CHECK_REFUSED(validate(), invalid("row_starts is set"));
  args.row_starts = nullptr;
  CHECK(validate().max_tokens == 15);
}

}  // namespace kiln::test
