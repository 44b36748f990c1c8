#include <kiln/delta_rule.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>

#include "deploy/model_plan.h"
#include "driver/context.h"
#include "ops/delta_rule/arguments.h"
#include "reference/problem.h"
#include "tests/host/fake_tensors.h"
#include "tests/support/allocations.h"
#include "tests/support/refusal.h"

namespace kiln::test {
namespace {

using Args = kiln_delta_rule_args;
using Catch::Matchers::ContainsSubstring;

Json descriptor_with(const char* fields) {
  Json descriptor = {{"op", "delta_rule"}, {"heads", 2}, {"head_dim", 128}};
  descriptor.update(Json::parse(fields));
  return descriptor;
}

Json canonical(const char* fields) { return make_operation(descriptor_with(fields))->descriptor(); }

struct DeltaRuleArguments : fake::Tensors {
  delta_rule::Descriptor descriptor = delta_rule::parse_descriptor(descriptor_with(
      R"({"value_heads": 4, "value_dim": 64, "conv_taps": 4, "out_norm": "silu",
          "draft_tokens": 2})"));
  Args args{.q = bf16({5, 2, 128}, {768, 128, 1}),
            .k = bf16({5, 2, 128}, {768, 128, 1}),
            .v = bf16({5, 4, 64}, {768, 64, 1}),
            .gate = bf16({5, 4, 128}),
            .beta = bf16({5, 4}, {1, 5}),
            .out = bf16({5, 4, 64}),
            .a_log = make(kFloat32, {4}),
            .gate_bias = make(kFloat32, {4, 128}),
            .state = make(kFloat32, {9, 4, 64, 128}),
            .q_starts = make(kInt32, {4}),
            .state_slots = make(kInt32, {3}, {7}),
            .has_state = make({kDLBool, 8, 1}, {3}),
            .conv_weight = bf16({768, 4}),
            .conv_state = bf16({9, 768, 5}, {3840, 1, 768}),
            .out_gate = bf16({5, 4, 64}),
            .norm_weight = bf16({64}),
            .draft_lens = make(kInt32, {3}),
            .accepted_lens = make(kInt32, {3}),
            .drafts = make(kFloat32, {9, 2, 4, 320})};

  Limits validate() { return delta_rule::validate_arguments(descriptor, args, fake::kDevice); }

  template <typename T>
  Limits with(T Args::* field, std::type_identity_t<T> value) {
    Args changed = args;
    changed.*field = value;
    return delta_rule::validate_arguments(descriptor, changed, fake::kDevice);
  }
};

constexpr const char* kKimi = R"({"num_hidden_layers": 4, "rms_norm_eps": 1e-5,
    "linear_attn_config": {"kda_layers": [1, 2, 3], "num_heads": 32, "head_dim": 128,
                           "short_conv_kernel_size": 4}})";
constexpr const char* kQwen = R"({"full_attention_interval": 4, "num_hidden_layers": 8,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4})";

ModelPlan plan(const char* layers, const char* changes, int tensor_parallel = 1) {
  Json model = {{"hidden_size", 8192}, {"num_attention_heads", 64}};
  model.merge_patch(Json::parse(layers));
  model.merge_patch(Json::parse(changes));
  return plan_model(ModelConfig(model), {.tensor_parallel = tensor_parallel});
}

Json planned(const char* layers, const char* changes, int tensor_parallel = 1) {
  const ModelPlan found = plan(layers, changes, tensor_parallel);
  CHECK(found.unserved.empty());
  const auto is_delta_rule = [](const Json& each) { return each.at("op") == "delta_rule"; };
  REQUIRE(std::ranges::count_if(found.descriptors, is_delta_rule) == 1);
  return *std::ranges::find_if(found.descriptors, is_delta_rule);
}

}  // namespace

TEST_CASE("the delta rule's defaults are bounded KDA, and survive a round trip", "[delta_rule]") {
  CHECK(canonical("{}") == Json::parse(R"({"op": "delta_rule", "dtype": "bf16", "heads": 2,
      "value_heads": 2, "head_dim": 128, "value_dim": 128, "decay": "channel", "gate": "bounded",
      "gate_bound": 5, "state_dtype": "fp32", "conv_taps": 0, "out_norm": "none", "norm_eps": 0,
      "draft_tokens": 0})"));
  CHECK(canonical(R"({"op": "kda"})") == canonical("{}"));
  const Json layer = canonical(R"({"decay": "head", "gate": "softplus", "dtype": "fp16",
      "state_dtype": "fp16", "out_norm": "silu", "conv_taps": 4, "draft_tokens": 3})");
  CHECK(layer["norm_eps"] == 1e-6);
  CHECK(make_operation(layer)->descriptor() == layer);
}

TEST_CASE("a wrong delta rule descriptor names its field and the remedy", "[delta_rule]") {
  CHECK_REFUSED(canonical(R"({"head_dim": 96})"), unsupported("head_dim", "64 or 128"));
  CHECK_REFUSED(canonical(R"({"value_dim": 256})"), unsupported("value_dim", "64 or 128"));
  CHECK_REFUSED(canonical(R"({"value_heads": 3})"), invalid("value_heads", "multiple"));
  CHECK_REFUSED(canonical(R"({"conv_taps": 5})"), unsupported("conv_taps", "4"));
  CHECK_REFUSED(canonical(R"({"conv_taps": 1})"), unsupported("conv_taps", "2 to 4"));
  CHECK_REFUSED(canonical(R"({"draft_tokens": 8})"), unsupported("draft_tokens", "7"));
  CHECK_REFUSED(canonical(R"({"state_dtype": "fp16"})"), unsupported("state_dtype", "bf16"));
  CHECK_REFUSED(canonical(R"({"gate_bound": -5})"), invalid("gate_bound"));
  CHECK_REFUSED(canonical(R"({"gate": "softplus", "gate_bound": 5})"),
                invalid("gate_bound", "bounded"));
  CHECK_REFUSED(canonical(R"({"norm_eps": 1e-5})"), invalid("norm_eps", "out_norm"));
}

TEST_CASE_METHOD(DeltaRuleArguments, "good delta rule arguments cost no allocation",
                 "[delta_rule]") {
  const std::size_t before = allocation_count();
  const Limits batch = validate();
  const std::size_t after = allocation_count();
  CHECK(after == before);
  CHECK(batch.max_tokens == 5);
  CHECK(batch.max_requests == 3);
}

TEST_CASE_METHOD(DeltaRuleArguments, "a run without tokens is not skipped if it may accept drafts",
                 "[delta_rule]") {
  args.q = args.k = bf16({0, 2, 128});
  args.v = args.out = args.out_gate = bf16({0, 4, 64});
  args.gate = bf16({0, 4, 128});
  args.beta = bf16({0, 4});
  CHECK(validate().max_tokens > 0);
}

TEST_CASE_METHOD(DeltaRuleArguments, "wrong delta rule arguments are named", "[delta_rule]") {
  CHECK_REFUSED(with(&Args::k, bf16({6, 2, 128})), invalid("k has", "tokens = 5"));
  CHECK_REFUSED(with(&Args::gate, bf16({5, 4})), invalid("gate has rank 2"));
  CHECK_REFUSED(with(&Args::a_log, bf16({4})), invalid("a_log", "float32"));
  CHECK_REFUSED(with(&Args::state, make(kFloat32, {9, 4, 128, 64})),
                invalid("state", "value_dim = 64, head_dim = 128"));
  CHECK_REFUSED(with(&Args::state, make(kFloat32, {9, 4, 64, 128}, {65536, 16384, 256, 1})),
                invalid("state has stride 256", "head_dim"));
  CHECK_REFUSED(with(&Args::state_slots, make(kInt32, {4})), invalid("state_slots", "= 3"));
  CHECK_REFUSED(with(&Args::q_starts, nullptr), invalid("state_slots", "= 5"));
  CHECK_REFUSED(with(&Args::conv_state, bf16({9, 768, 3})),
                invalid("conv_state", "draft_tokens = 5"));
  CHECK_REFUSED(with(&Args::conv_state, bf16({9, 768, 5}, {0, 5, 1})),
                invalid("conv_state overlaps"));
  CHECK_REFUSED(with(&Args::out_gate, nullptr), invalid("out_gate is NULL"));
  CHECK_REFUSED(with(&Args::drafts, make(kFloat32, {8, 2, 4, 320})),
                invalid("drafts", "slots = 9"));
  CHECK_REFUSED(with(&Args::scale, std::nanf("")), invalid("scale is nan"));
  CHECK_REFUSED(with(&Args::max_q_len, -1), invalid("max_q_len is -1"));
  descriptor.conv_taps = 0;
  CHECK_REFUSED(validate(), invalid("conv_weight is set", "conv_taps"));
}

TEST_CASE("every delta rule candidate is legal, and each bucket's workload lies in it",
          "[delta_rule]") {
  const Target target = arch_target(GENERATE("sm_80", "sm_86", "sm_90a", "sm_120"));
  const auto operation = make_operation(descriptor_with(
      GENERATE("{}", R"({"heads": 32})", R"({"heads": 24, "value_heads": 48, "head_dim": 64})",
               R"({"heads": 96, "conv_taps": 4, "out_norm": "sigmoid", "draft_tokens": 7})")));
  const std::vector<Bucket> buckets = operation->buckets();
  for (std::size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    Json row = operation->descriptor();
    row.update(buckets[bucket].workload);
    CHECK(operation->bucket_for(workload_limits(row)) == bucket);
    for (const Config& config : operation->candidates(bucket, target)) {
      for (const KernelSpec& spec : operation->kernels(config, target)) {
        CHECK(spec.shared_bytes <= target.shared_bytes_per_block);
      }
    }
  }
}

TEST_CASE("a step's blocks share a value head only where its rows are independent",
          "[delta_rule]") {
  const auto kernels = [](const char* fields, const char* changes, const char* arch = "sm_90a") {
    const auto operation = make_operation(descriptor_with(fields));
    Config config = operation->candidates(0, arch_target(arch)).front();
    config.update(Json::parse(changes));
    return operation->kernels(config, arch_target(arch));
  };
  CHECK_NOTHROW(kernels("{}", R"({"step_splits": 2})"));
  for (const char* fields :
       {R"({"conv_taps": 4})", R"({"out_norm": "silu"})", R"({"draft_tokens": 1})"}) {
    CHECK_REFUSED(kernels(fields, R"({"step_splits": 2})"), invalid("step_splits"));
  }
  CHECK_REFUSED(kernels(R"({"head_dim": 64})", R"({"step_threads": 512, "step_blocks": 1})"),
                invalid("step_threads", "8 values"));
  CHECK_REFUSED(kernels("{}", R"({"step_bulk": 1})", "sm_80"), invalid("step_bulk"));
}

TEST_CASE("KDA layers are planned with the gate that the config states", "[delta_rule][deploy]") {
  CHECK(planned(kKimi, "{}", 4) == canonical(R"({"heads": 8, "gate": "softplus", "conv_taps": 4,
      "out_norm": "sigmoid", "norm_eps": 1e-5})"));
  CHECK(planned(kKimi, R"({"linear_attn_config": {"gate_lower_bound": -4}})")["gate_bound"] == 4);
  const Json flat = planned(R"({"model_type": "glm5_next", "linear_num_heads": 64,
      "linear_head_dim": 128, "layer_types": ["linear_attention", "full_attention"]})",
                            "{}");
  CHECK(flat["heads"] == 64);
  CHECK(flat["gate_bound"] == 5);
}

TEST_CASE("Gated DeltaNet layers divide their value heads among GPUs", "[delta_rule][deploy]") {
  CHECK(planned(kQwen, "{}", 8) == canonical(R"({"heads": 2, "value_heads": 4, "decay": "head",
      "gate": "softplus", "conv_taps": 4, "out_norm": "silu"})"));
  CHECK(planned(kQwen, "{}", 32)["heads"] == 1);
  CHECK(planned(kQwen, R"({"output_gate_type": "sigmoid"})")["out_norm"] == "sigmoid");
  CHECK_REFUSED(plan(kQwen, "{}", 64), invalid("Gated DeltaNet", "value_heads 32"));
}

TEST_CASE("a delta rule that Kiln cannot serve is named", "[delta_rule][deploy]") {
  const auto [changes, named] = GENERATE(table<const char*, const char*>(
      {{R"({"linear_key_head_dim": 96})", "head_dim"},
       {R"({"model_type": "olmo_hybrid"})", "linear_allow_neg_eigval"}}));
  const ModelPlan found = plan(kQwen, changes);
  REQUIRE(found.unserved.size() == 1);
  CHECK_THAT(found.unserved[0], ContainsSubstring(named));
}

}  // namespace kiln::test
