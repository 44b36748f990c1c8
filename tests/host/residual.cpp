#include <kiln/residual.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "deploy/model_plan.h"
#include "driver/context.h"
#include "ops/operation.h"
#include "tests/host/fake_tensors.h"
#include "tests/support/allocations.h"
#include "tests/support/refusal.h"

namespace kiln::test {
namespace {

std::unique_ptr<Operation> make_residual(const char* op, const char* changes = "{}") {
  Json descriptor = {{"op", op}, {"hidden", 128}};
  if (descriptor["op"] == "hyper_connection") descriptor["rank"] = 64;
  descriptor.update(Json::parse(changes));
  return make_operation(descriptor);
}

template <typename Args>
struct Arguments : fake::Tensors {
  std::unique_ptr<Operation> operation;
  Args args{};

  DLTensor* floats(const fake::Sizes& shape, const fake::Sizes& strides = {}) {
    return make(kFloat32, shape, strides);
  }

  void validate(const Args& given) const {
    const auto before = allocation_count();
    const Limits limits = operation->validate(&given, fake::kDevice);
    CHECK(allocation_count() == before);
    CHECK(limits.max_tokens == 5);
  }

  template <typename Member, typename Value>
  void with(Member Args::* member, Value value) const {
    Args changed = args;
    changed.*member = value;
    validate(changed);
  }
};

// Those of the residual families, for a small dense model with `fields`.
ModelPlan plan_residuals(const char* fields, const ModelOptions& options = {}) {
  Json model = Json::parse(R"({"hidden_size": 2560, "num_attention_heads": 20,
                               "num_hidden_layers": 30, "rms_norm_eps": 1e-5})");
  model.update(Json::parse(fields));
  ModelPlan plan = plan_model(ModelConfig(model), options);
  std::erase_if(plan.descriptors, [](const Json& each) { return !each.contains("norm_eps"); });
  return plan;
}

}  // namespace

TEST_CASE("residual descriptors parse to themselves, and have legal configs", "[residual]") {
  const char* op = GENERATE("attn_res", "attn_res_summary", "mhc", "hyper_connection");
  const Target target = arch_target(GENERATE("sm_80", "sm_86", "sm_90a", "sm_120"));
  for (const int hidden : {64, 1088, 7168, 8192, 16384}) {
    Json changes = {{"hidden", hidden}};
    if (std::string_view(op) == "hyper_connection") changes["rank"] = 320;
    if (std::string_view(op) == "attn_res_summary")
      changes["max_blocks"] = std::min(65536 / hidden, 16);
    INFO(op << changes << " on " << target.arch);
    const auto operation = make_residual(op, changes.dump().c_str());
    CHECK(make_operation(operation->descriptor())->descriptor() == operation->descriptor());
    for (std::size_t bucket = 0; bucket < operation->buckets().size(); ++bucket) {
      CHECK(operation->bucket_for(
                {.max_tokens = operation->buckets()[bucket].workload["tokens"]}) == bucket);
      const std::vector<Config> configs = operation->candidates(bucket, target);
      REQUIRE(!configs.empty());
      for (const Config& config : configs) {
        for (const KernelSpec& spec : operation->kernels(config, target)) {
          CHECK(spec.shared_bytes <= target.shared_bytes_per_block);
        }
      }
    }
  }
}

TEST_CASE("Mix copies in bulk only where both projections fit an SM", "[residual]") {
  const auto down_entry = [](int hidden, const char* arch) {
    const Json changes = {{"hidden", hidden}, {"rank", 320}};
    const auto operation = make_residual("hyper_connection", changes.dump().c_str());
    const Target target = arch_target(arch);
    return operation->kernels(operation->candidates(0, target).front(), target).at(1).entry;
  };
  CHECK(down_entry(2560, "sm_90a") == "hyper_connection_down_bulk");
  CHECK(down_entry(4096, "sm_90a") == "hyper_connection_down_thin");
  CHECK(down_entry(2560, "sm_120") == "hyper_connection_down_thin");
}

TEST_CASE("residual descriptors name what they refuse", "[residual][descriptor]") {
  CHECK_REFUSED(make_residual("attn_res", R"({"hidden": 100})"), unsupported("hidden", "64"));
  CHECK_REFUSED(make_residual("mhc", R"({"hidden": 20480})"), unsupported("hidden", "16384"));
  CHECK_REFUSED(make_residual("mhc", R"({"hidden": 0})"), invalid("hidden"));
  CHECK_REFUSED(make_residual("attn_res", R"({"norm_eps": 0})"), invalid("norm_eps"));
  CHECK_REFUSED(make_residual("attn_res", R"({"max_blocks": 4})"), invalid("max_blocks"));
  CHECK_REFUSED(make_residual("attn_res_summary", R"({"hidden": 16384})"),
                unsupported("hidden", "max_blocks"));
  CHECK_REFUSED(make_residual("mhc", R"({"streams": 8})"), unsupported("streams", "4"));
  CHECK_REFUSED(make_residual("mhc", R"({"hidden": 64, "fp8_scales": "exact"})"),
                invalid("hidden", "128"));
  CHECK_REFUSED(make_residual("mhc", R"({"sinkhorn_rounds": 0})"), invalid("sinkhorn_rounds"));
  CHECK_REFUSED(make_residual("hyper_connection", R"({"streams": 2})"), unsupported("streams"));
  CHECK_REFUSED(make_residual("hyper_connection", R"({"rank": 512})"), unsupported("rank", "320"));
}

TEST_CASE_METHOD(Arguments<kiln_attn_res_args>, "attn_res' arguments are checked",
                 "[residual][arguments]") {
  using Args = kiln_attn_res_args;
  operation = make_residual("attn_res");
  args = {.prefix = bf16({5, 128}),
          .blocks = bf16({5, 3, 128}),
          .query = floats({128}),
          .out = bf16({5, 128})};
  validate(args);
  with(&Args::blocks, bf16({5, 0, 128}));
  CHECK_REFUSED(with(&Args::prefix, nullptr), invalid("prefix is NULL"));
  CHECK_REFUSED(with(&Args::restart, 1), invalid("y is NULL"));
  CHECK_REFUSED(with(&Args::restart, 2), invalid("restart is 2"));
  CHECK_REFUSED(with(&Args::query, bf16({128})), invalid("query", "float32"));
  CHECK_REFUSED(with(&Args::out, bf16({6, 128})), invalid("out", "tokens = 5"));
  CHECK_REFUSED(with(&Args::blocks, bf16({5, 3, 128}, {400, 132, 1})),
                invalid("blocks", "16 bytes"));
  CHECK_REFUSED(with(&Args::summary, args.out), invalid("blocks is set"));
  CHECK_REFUSED(with(&Args::summary_lse, floats({5})), invalid("summary_lse is set"));
  args.blocks = nullptr;
  args.summary = bf16({5, 128}, {1024, 1});
  CHECK_REFUSED(validate(args), invalid("summary_lse is NULL"));
  with(&Args::summary_lse, floats({5}, {8}));
}

TEST_CASE_METHOD(Arguments<kiln_attn_res_summary_args>, "attn_res_summary's arguments are checked",
                 "[residual][arguments]") {
  using Args = kiln_attn_res_summary_args;
  operation = make_residual("attn_res_summary");
  args = {.blocks = bf16({5, 3, 128}),
          .queries = floats({6, 128}),
          .summaries = bf16({5, 6, 128}),
          .lse = floats({5, 6}, {1, 5})};
  validate(args);
  CHECK_REFUSED(with(&Args::blocks, bf16({5, 9, 128})), invalid("9 blocks", "1 to 8"));
  CHECK_REFUSED(with(&Args::blocks, bf16({5, 0, 128})), invalid("0 blocks"));
  CHECK_REFUSED(with(&Args::queries, floats({7, 128})), invalid("summaries", "queries = 7"));
  CHECK_REFUSED(with(&Args::lse, floats({5, 6}, {0, 1})), invalid("lse overlaps"));
}

TEST_CASE_METHOD(Arguments<kiln_mhc_args>, "mhc's arguments are checked", "[residual][arguments]") {
  using Args = kiln_mhc_args;
  operation = make_residual("mhc");
  args = {.streams = bf16({5, 4, 128}), .post = floats({5, 4}), .comb = floats({5, 4, 4})};
  CHECK_REFUSED(validate(args), invalid("nothing to do"));
  args.y = bf16({5, 128});
  validate(args);
  CHECK_REFUSED(with(&Args::out, args.y), invalid("out is set", "weight"));
  CHECK_REFUSED(with(&Args::norm_weight, bf16({128})), invalid("norm_weight is set"));
  CHECK_REFUSED(with(&Args::comb, nullptr), invalid("comb is NULL"));
  CHECK_REFUSED(with(&Args::pre, args.post), invalid("pre is set", "single_pass"));
  CHECK_REFUSED(with(&Args::streams, bf16({5, 4, 128}, {128, 8, 1})), invalid("streams overlaps"));

  args.weight = floats({24, 512});
  args.scale = floats({3});
  args.bias = floats({24});
  CHECK_REFUSED(validate(args), invalid("out is NULL"));
  args.out = args.y;
  validate(args);
  CHECK_REFUSED(with(&Args::weight, floats({20, 512})), invalid("20 rows", "24"));
  CHECK_REFUSED(with(&Args::weight, floats({4, 512})), invalid("scale", "scales = 1"));
  CHECK_REFUSED(with(&Args::weight, nullptr), invalid("scale is set"));

  args.out_fp8 = make(kFloat8E4m3, {5, 128});
  CHECK_REFUSED(validate(args), invalid("out_fp8 is set", "fp8_scales"));
  operation = make_residual("mhc", R"({"fp8_scales": "power_of_two"})");
  CHECK_REFUSED(validate(args), invalid("out_scales is NULL"));
  with(&Args::out_scales, floats({5, 1}));
  args.out_fp8 = nullptr;

  operation = make_residual("mhc", R"({"single_pass": true})");
  CHECK_REFUSED(validate(args), invalid("pre is NULL"));
  with(&Args::pre, floats({5, 4}));
  CHECK_REFUSED(with(&Args::weight, floats({4, 512})), invalid("4 rows"));
}

TEST_CASE_METHOD(Arguments<kiln_hyper_connection_args>, "hyper_connection's arguments are checked",
                 "[residual][arguments]") {
  using Args = kiln_hyper_connection_args;
  operation = make_residual("hyper_connection");
  args = {.streams = bf16({5, 4, 128}), .y = bf16({5, 128}), .inject = floats({5, 4})};
  validate(args);
  CHECK_REFUSED(with(&Args::y, nullptr), invalid("nothing to do"));
  CHECK_REFUSED(with(&Args::inject, nullptr), invalid("inject is NULL"));
  CHECK_REFUSED(with(&Args::inject_weight, bf16({4, 512})), invalid("inject_weight is set"));
  CHECK_REFUSED(with(&Args::out, args.y), invalid("norm_weight is NULL"));

  args = {.streams = args.streams,
          .out = args.y,
          .norm_weight = bf16({512}),
          .down_weight = bf16({64, 512}),
          .up_weight = bf16({512, 64})};
  validate(args);
  CHECK_REFUSED(with(&Args::up_weight, args.down_weight), invalid("up_weight", "rank = 64"));
  CHECK_REFUSED(with(&Args::inject_weight, bf16({4, 512})), invalid("inject is NULL"));
}

TEST_CASE("a model's config names its residual operations", "[residual][deploy]") {
  const auto canonical = [](const char* op, Json changes) {
    changes.update({{"hidden", 2560}, {"norm_eps", 1e-5}});
    return make_residual(op, changes.dump().c_str())->descriptor();
  };
  using List = std::vector<Json>;
  CHECK(plan_residuals("{}").descriptors.empty());
  CHECK(plan_residuals(R"({"attn_res_block_size": 12})", {.tensor_parallel = 4}).descriptors ==
        List{canonical("attn_res", Json::object()),
             canonical("attn_res_summary", {{"max_blocks", 3}})});
  CHECK(plan_residuals(R"({"hc_mult": 4, "hc_sinkhorn_iters": 10, "hc_eps": 1e-4})").descriptors ==
        List{canonical("mhc", {{"sinkhorn_rounds", 10}, {"eps", 1e-4}})});
  CHECK(plan_residuals(R"({"hc_mult": 4, "hc_sinkhorn_iters": 20, "model_type": "deepseek_v41"})")
            .descriptors == List{canonical("mhc", {{"single_pass", true}})});
  CHECK(plan_residuals(R"({"hc_count": 4, "hc_lowrank": 320})").descriptors ==
        List{canonical("hyper_connection", {{"rank", 320}})});

  for (const char* unserved : {R"({"hc_mult": 4})", R"({"hc_mult": 2, "hc_sinkhorn_iters": 20})",
                               R"({"n_layers_per_attn_res_block": 6})"}) {
    const ModelPlan plan = plan_residuals(unserved);
    CHECK(plan.descriptors.empty());
    CHECK(plan.unserved.size() == 1);
  }
}

}  // namespace kiln::test
