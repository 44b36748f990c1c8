#include <kiln/moe.h>

#include <catch2/catch_test_macros.hpp>

#include "driver/context.h"
#include "ops/repack/operation.h"
#include "tests/host/fake_tensors.h"
#include "tests/support/allocations.h"
#include "tests/support/refusal.h"

namespace kiln::test {
namespace {

constexpr DLDataType kByte{kDLUInt, 8, 1};

// 192 weight rows of 256 inputs.
std::unique_ptr<Operation> make_repack(const char* changes) {
  Json descriptor = {{"op", "repack"}, {"inputs", 256}, {"outputs", 96}, {"gated", true}};
  descriptor.update(Json::parse(changes));
  return repack::make_operation(descriptor);
}

std::size_t bytes_of(const char* changes) {
  return repack::packed_bytes(make_repack(changes)->descriptor());
}

struct RepackCall : fake::Tensors {
  std::unique_ptr<Operation> operation;
  kiln_repack_args args{};

  explicit RepackCall(const char* changes) : operation(make_repack(changes)) {
    DLTensor* packed = make(kByte, {3, static_cast<std::int64_t>(bytes_of(changes))});
    packed->byte_offset = 256;
    args.packed = packed;
  }

  [[nodiscard]] std::int64_t experts() const {
    return operation->validate(&args, fake::kDevice).max_tokens;
  }
};

}  // namespace

TEST_CASE("a repack descriptor fills in its defaults and refuses what does not fit", "[repack]") {
  const auto awq = make_repack(R"({"weights": "int4", "checkpoint": "awq"})");
  CHECK(awq->descriptor() == Json::parse(R"({"op": "repack", "dtype": "bf16", "weights": "int4",
      "group_size": 128, "checkpoint": "awq", "inputs": 256, "outputs": 96, "gated": true,
      "gate_up_layout": "gate_first"})"));
  CHECK(repack::make_operation(awq->descriptor())->descriptor() == awq->descriptor());
  CHECK(make_repack("{}")->descriptor().at("checkpoint") == "transposed");

  CHECK_REFUSED(make_repack(R"({"weights": "mxfp4", "checkpoint": "awq"})"),
                invalid("checkpoint", "rows"));
  CHECK_REFUSED(make_repack(R"({"checkpoint": "rows"})"), invalid("checkpoint", "transposed"));
  CHECK_REFUSED(make_repack(R"({"weights": "fp8_tensor"})"), invalid("without a repack"));
  CHECK_REFUSED(make_repack(R"({"weights": "int4", "group_size": 96})"), invalid("divides 256"));
  CHECK_REFUSED(make_repack(R"({"inputs": 65536, "outputs": 65536})"), unsupported("2 GiB"));
}

TEST_CASE("a packed expert holds its blocks and a factor for each row", "[repack]") {
  // Three bands of four blocks; the sums are rounded up to 256.
  CHECK(bytes_of(R"({"weights": "mxfp4"})") == 12 * 2176 + 768);
  CHECK(bytes_of(R"({"weights": "nvfp4"})") == 12 * 2304 + 768);
  CHECK(bytes_of(R"({"weights": "int4"})") == 12 * 2208 + 768 + 128);
  CHECK(bytes_of(R"({"weights": "int4", "group_size": 32})") == 12 * 2368 + 768);
  CHECK(bytes_of(R"({"weights": "mxfp4", "inputs": 224})") == bytes_of(R"({"weights": "mxfp4"})"));
  CHECK(bytes_of("{}") == 98304);
}

TEST_CASE("a repack has one config and no workspace", "[repack]") {
  const auto operation = make_repack(R"({"weights": "nvfp4"})");
  const Target target = arch_target("sm_80");
  const std::vector<Config> configs = operation->candidates(0, target);
  REQUIRE(configs.size() == 1);
  CHECK(operation->kernels(configs.front(), target).size() == 1);
  CHECK(operation->workspace_bytes({.max_tokens = 128}, target) == 0);
  CHECK_REFUSED(operation->kernels({{"stages", 2}}, target), invalid("stages"));
}

TEST_CASE("a repack checks FP4 checkpoints", "[repack]") {
  RepackCall mxfp4(R"({"weights": "mxfp4"})");
  mxfp4.args.source.values = mxfp4.make(kByte, {3, 192, 8, 16});
  mxfp4.args.source.scales = mxfp4.make(kByte, {3, 192, 8});
  const std::size_t before = allocation_count();
  const std::int64_t experts = mxfp4.experts();
  const std::size_t after = allocation_count();
  CHECK(after == before);
  CHECK(experts == 3);
  mxfp4.args.source.values = mxfp4.make(kByte, {3, 96, 128});
  CHECK_REFUSED(mxfp4.experts(), invalid("[experts = 3, 2 * outputs = 192, inputs / 2 = 128]"));
  mxfp4.args.source.values = mxfp4.make(kByte, {3, 192, 128}, {49152, 256, 1});
  CHECK_REFUSED(mxfp4.experts(), invalid("source.values", "contiguous"));

  RepackCall nvfp4(R"({"weights": "nvfp4"})");
  nvfp4.args.source.values = nvfp4.make(kByte, {3, 192, 128});
  nvfp4.args.source.scales = nvfp4.make(kFloat8E4m3, {3, 192, 16});
  CHECK_REFUSED(nvfp4.experts(), invalid("source.global_scales", "matrices = 2"));
  for (const int matrices : {1, 2}) {
    nvfp4.args.source.global_scales = nvfp4.make(kFloat32, {3, matrices});
    CHECK(nvfp4.experts() == 3);
  }
  nvfp4.args.packed = nvfp4.make(kByte, {3, 1024});
  CHECK_REFUSED(nvfp4.experts(), invalid("packed", "kiln_repack_size = 28416"));
}

TEST_CASE("a repack checks int4 checkpoints", "[repack]") {
  RepackCall gptq(R"({"weights": "int4", "checkpoint": "gptq"})");
  kiln_expert_weights source{.values = gptq.make(kInt32, {3, 32, 192}),
                             .scales = gptq.make(kFloat16, {3, 2, 192}),
                             .zero_points = gptq.make(kInt32, {3, 2, 24})};
  gptq.args.source = source;
  CHECK(gptq.experts() == 3);

  RepackCall awq(R"({"weights": "int4", "checkpoint": "awq"})");
  awq.args.source = source;
  CHECK_REFUSED(awq.experts(), invalid("[experts = 3, inputs = 256, 2 * outputs / 8 = 24]"));
  awq.args.source.values = awq.make(kInt32, {3, 256, 24});
  CHECK(awq.experts() == 3);

  RepackCall rows(R"({"weights": "int4"})");
  source.values = rows.make(kInt32, {3, 192, 32});
  source.scales = rows.bf16({3, 192, 2});
  rows.args.source = source;
  CHECK_REFUSED(rows.experts(), invalid("source.zero_points", "gptq"));
  rows.args.source.zero_points = nullptr;
  CHECK(rows.experts() == 3);
}

TEST_CASE("a repack checks transposed weights, and never works in place", "[repack]") {
  RepackCall call("{}");
  call.args.source.values = call.bf16({3, 192, 256});
  CHECK_REFUSED(call.experts(), invalid("[experts = 3, inputs = 256, 2 * outputs = 192]"));
  call.args.source.values = call.bf16({3, 256, 192});
  CHECK(call.experts() == 3);
  call.args.packed = call.make(kByte, {3, 98304});
  CHECK_REFUSED(call.experts(), invalid("memory of its own"));
}

}  // namespace kiln::test
