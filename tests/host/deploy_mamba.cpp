// What pre-warm derives from the configs of models with Mamba or convolution layers.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "deploy/model_plan.h"
#include "tests/support/refusal.h"

namespace kiln::test {
namespace {

constexpr const char* kNemotron = R"({"model_type": "nemotron_h", "hidden_size": 4096,
  "hybrid_override_pattern": "M-M*", "num_attention_heads": 32, "num_key_value_heads": 8,
  "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128,
  "conv_kernel": 4})";
constexpr const char* kGranite = R"({"hidden_size": 1536, "num_attention_heads": 12,
  "layer_types": ["mamba", "attention"], "mamba_n_heads": 48, "mamba_d_head": "auto",
  "mamba_n_groups": 1, "mamba_d_state": 128, "mamba_d_conv": 4, "mamba_expand": 2})";
constexpr const char* kFalconH1 = R"({"hidden_size": 3072, "num_attention_heads": 12,
  "mamba_d_ssm": 3072, "mamba_n_heads": 24, "mamba_d_head": 128, "mamba_n_groups": 1,
  "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2, "mamba_rms_norm": true,
  "mamba_norm_before_gate": false})";
constexpr const char* kCodestral = R"({"model_type": "mamba2", "hidden_size": 4096, "expand": 2,
  "num_heads": 128, "head_dim": 64, "n_groups": 8, "state_size": 128, "conv_kernel": 4})";
constexpr const char* kJamba = R"({"hidden_size": 4096, "num_attention_heads": 32,
  "attn_layer_period": 8, "mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2})";
constexpr const char* kMamba = R"({"model_type": "mamba", "hidden_size": 2560, "expand": 2,
  "state_size": 16, "conv_kernel": 4})";
constexpr const char* kLfm2 = R"({"hidden_size": 2048, "num_attention_heads": 32,
  "layer_types": ["conv", "full_attention"], "conv_L_cache": 3})";

ModelPlan plan(const char* config, int ranks = 1, const char* changes = "{}") {
  Json model = Json::parse(config);
  model.update(Json::parse(changes));
  return plan_model(ModelConfig(model), {.tensor_parallel = ranks});
}

void check_fields(const Json& descriptor, const std::string& expected) {
  Json changed = descriptor;
  changed.update(Json::parse(expected));
  CHECK(descriptor == changed);
}

}  // namespace

TEST_CASE("a Mamba layer gets its convolution and its scan", "[deploy][mamba]") {
  const auto [config, ranks, convolved, scan] = GENERATE(table<const char*, int, int, std::string>({
      {kNemotron, 1, 10240, R"({"heads": 128, "groups": 8, "gate": true, "norm_groups": 8})"},
      {kNemotron, 4, 2560, R"({"heads": 32, "groups": 2, "norm_groups": 2})"},
      {kNemotron, 16, 768, R"({"heads": 8, "groups": 1, "gate": true, "norm_groups": 0})"},
      {kGranite, 1, 3328, R"({"heads": 48, "head_dim": 64, "norm_groups": 1})"},
      {kFalconH1, 1, 3584, R"({"heads": 24, "head_dim": 128, "state_dim": 256, "gate": true})"},
      {kCodestral, 2, 5120, R"({"version": 2, "heads": 64, "head_dim": 64, "groups": 4})"},
      {kJamba, 8, 1024, R"({"version": 1, "channels": 1024, "state_dim": 16, "gate": true})"},
      {kMamba, 1, 5120, R"({"version": 1, "channels": 5120})"},
  }));
  CAPTURE(config, ranks);
  const ModelPlan planned = plan(config, ranks);
  CHECK(planned.unserved.empty());
  check_fields(planned.descriptors.at(0),
               fmt::format(R"({{"op": "short_conv", "channels": {}, "taps": 4}})", convolved));
  check_fields(planned.descriptors.at(1), scan);
  const bool hybrid = config != kCodestral && config != kMamba;
  CHECK((planned.descriptors.size() > 2) == hybrid);
}

TEST_CASE("only a norm after the gate is fused", "[deploy][mamba]") {
  check_fields(plan(kFalconH1, 1, R"({"mamba_rms_norm": false})").descriptors.at(1),
               R"({"gate": true, "norm_groups": 0})");
  check_fields(plan(kFalconH1, 1, R"({"mamba_norm_before_gate": true})").descriptors.at(1),
               R"({"gate": false, "norm_groups": 0})");
}

TEST_CASE("LFM's layers get a convolution without an activation", "[deploy][mamba]") {
  const ModelPlan planned = plan(kLfm2, 2);
  CHECK(planned.unserved.empty());
  check_fields(planned.descriptors.at(0), R"({"channels": 1024, "taps": 3, "activation": "none"})");
  CHECK(planned.descriptors.at(1)["op"] == "attention");
}

TEST_CASE("a Mamba layer that Kiln cannot serve or divide is named", "[deploy][mamba]") {
  using Catch::Matchers::ContainsSubstring;
  CHECK_THAT(plan(kNemotron, 1, R"({"ssm_state_size": 96})").unserved.at(0),
             ContainsSubstring("state_dim"));
  CHECK_THAT(plan(kJamba, 1, R"({"n_mamba_heads": 2})").unserved.at(0),
             ContainsSubstring("n_mamba_heads"));
  CHECK_REFUSED(plan(kCodestral, 3), invalid("Mamba-2", "1, 2, 4, 8, 16, 32, 64, 128"));
}

}  // namespace kiln::test
