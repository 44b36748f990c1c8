// Every routing, activation, layout and weight format, several to a descriptor.
#include "tests/gpu/cases.h"
#include "tests/gpu/moe_descriptors.h"

namespace kiln::test {
namespace {

struct MoeFeatureFixture : GpuFixture {
  void check_edges(const char* op, std::initializer_list<const char*> texts) const {
    std::vector<Json> descriptors;
    for (const char* text : texts) descriptors.emplace_back(Json::parse(text))["op"] = op;
    check_cases(*this, descriptors, Coverage::kBothTiers, [&](const Subject& each, std::size_t) {
      check_configs(each, edge_workloads(*each.operation));
    });
  }
};

}  // namespace

TEST_CASE_METHOD(MoeFeatureFixture, "MoE features combine over 16-bit weights", "[moe][features]") {
  check_edges(
      "moe",
      {
          // Weights this large carry the gates past the default clamp, and some past this one.
          R"({"experts": 16, "top_k": 1, "hidden": 200, "intermediate": 1408, "scoring": "sigmoid",
              "renormalize": false, "routed_scale": 50, "weight_on_input": true,
              "shared_experts": 1, "activation": "clamped_swiglu", "clamp": 100, "alpha": 1,
              "gate_up_layout": "interleaved", "bias": true})",
          R"({"dtype": "fp16", "experts": 24, "top_k": 6, "hidden": 2880, "intermediate": 72,
              "groups": 8, "top_groups": 3, "renormalize": false, "routed_scale": 2.5,
              "activation": "geglu_tanh", "gate_up_layout": "up_first"})",
          R"({"experts": 9, "top_k": 2, "hidden": 192, "intermediate": 328, "activation": "gelu",
              "local_experts": 4, "bias": true})",
      });
}

TEST_CASE_METHOD(MoeFeatureFixture, "MoE features combine over FP8 weights", "[moe][features]") {
  check_edges(
      "moe",
      {
          kFp8BlockMoe,
          kFp8TensorMoe,
          R"({"dtype": "fp16", "experts": 8, "top_k": 3, "hidden": 2880, "intermediate": 192,
              "weights": "fp8_block128", "intermediate_block": 64, "gate_up_layout": "up_first",
              "bias": true})",
          R"({"experts": 16, "top_k": 1, "hidden": 272, "intermediate": 1408, "scoring": "sigmoid",
              "renormalize": false, "weight_on_input": true, "shared_experts": 1,
              "weights": "fp8_channel", "gate_up_layout": "interleaved"})",
          R"({"experts": 8, "top_k": 4, "hidden": 384, "intermediate": 464, "activation": "relu2",
              "weights": "fp8_block128"})",
      });
}

TEST_CASE_METHOD(MoeFeatureFixture, "MoE features combine over 4-bit weights", "[moe][features]") {
  check_edges(
      "moe",
      {
          kMxfp4Moe,
          kInt4Moe,
          R"({"experts": 8, "top_k": 2, "hidden": 1408, "intermediate": 128, "weights": "int4",
              "activation": "gelu_tanh", "weight_on_input": true, "bias": true})",
          R"({"experts": 8, "top_k": 2, "hidden": 208, "intermediate": 176, "weights": "nvfp4",
              "gate_up_layout": "up_first", "scoring": "sigmoid"})",
          R"({"dtype": "fp16", "experts": 4, "top_k": 2, "hidden": 96, "intermediate": 2880,
              "weights": "mxfp4", "activation": "relu2"})",
      });
}

TEST_CASE_METHOD(MoeFeatureFixture, "the combine follows the down projection's stripes", "[moe]") {
  check_edges("moe", {kStripedMoe});
}

TEST_CASE_METHOD(MoeFeatureFixture, "route is right for every routing", "[moe][features]") {
  check_edges(
      "route",
      {
          kGroupedRoute,
          R"({"experts": 1, "top_k": 1})",
          R"({"experts": 1024, "top_k": 16})",
          R"({"experts": 60, "top_k": 4, "renormalize": false})",
          R"({"experts": 16, "top_k": 1, "scoring": "sigmoid", "renormalize": false})",
          R"({"experts": 384, "top_k": 8, "scoring": "sigmoid", "routed_scale": 2.827})",
          R"({"experts": 160, "top_k": 6, "groups": 8, "top_groups": 3, "renormalize": false,
              "routed_scale": 16})",
          R"({"experts": 15, "top_k": 5, "scoring": "sigmoid", "groups": 3, "top_groups": 1})",
          R"({"experts": 64, "top_k": 7, "scoring": "sigmoid", "groups": 32, "top_groups": 5})",
      });
}

TEST_CASE_METHOD(MoeFeatureFixture, "grouped_gemm is right in both forms", "[moe][features]") {
  check_edges("grouped_gemm",
              {
                  kContiguousGemm,
                  kMaskedGemm,
                  R"({"dtype": "fp16", "experts": 40, "inputs": 192, "outputs": 96, "masked": true,
                      "weights": "int4", "group_size": 32, "activation": "geglu",
                      "gate_up_layout": "interleaved"})",
                  R"({"experts": 3, "inputs": 1408, "outputs": 144, "weights": "fp8_tensor"})",
              });
}

TEST_CASE_METHOD(GpuFixture, "the FP8 token path takes any number of units a step", "[moe]") {
  Subject steps = subject(Json::parse(R"({"op": "moe", "experts": 8, "top_k": 3, "hidden": 1408,
      "intermediate": 640, "weights": "fp8_block128"})"),
                          Coverage::kServing);
  Config config = steps.operation->candidates(0, target()).front();
  REQUIRE(config.at("token_path") == 1);
  steps.configs.clear();
  for (int units = 1; units <= 8; ++units) {
    config["token_up_step_units"] = config["token_down_step_units"] = units;
    config["token_up_stages"] = config["token_down_stages"] = 1;
    steps.configs.push_back(config);
  }
  compile({steps});
  check_configs(steps, std::vector<Json>(1, Json{{"tokens", 2}}));
}

TEST_CASE_METHOD(GpuFixture, "a batch above the workspace cap runs in chunks", "[moe]") {
  const Subject capped = subject(Json::parse(R"({"op": "moe", "experts": 8, "top_k": 4,
      "hidden": 1024, "intermediate": 256, "weights": "fp8_block128", "shared_experts": 1,
      "workspace_cap_mb": 16})"),
                                 Coverage::kServing);
  CHECK(capped.operation->workspace_bytes({.max_tokens = 4001}, target()) <= 16'000'000);
  compile({capped});
  const Json workloads = Json::parse(R"([
      {"tokens": 4001, "options": {"in_place": true, "shared_weights": true}},
      {"tokens": 3000, "options": {"routing": "int64", "pattern": "zeros", "strided": true}}])");
  check_configs(capped, workloads.get<std::vector<Json>>());
}

}  // namespace kiln::test
