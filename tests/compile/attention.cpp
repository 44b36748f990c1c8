#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <filesystem>
#include <set>
#include <string>

#include "compiler/compiler.h"
#include "deploy/model_plan.h"
#include "driver/context.h"
#include "ops/operation.h"
#include "render/render.h"
#include "tests/compile/best_guesses.h"

namespace kiln {
namespace {

constexpr const char* kLlama = R"({"op": "attention", "q_heads": 32, "kv_heads": 8,
    "head_dim": 128, "page_size": 16})";
constexpr const char* kFp8Cache = R"({"op": "attention", "q_heads": 16, "kv_heads": 8,
    "head_dim": 256, "page_size": 16, "kv_dtype": "fp8_e4m3"})";
constexpr const char* kWide = R"({"op": "attention", "q_heads": 8, "kv_heads": 2,
    "head_dim": 512, "page_size": 16})";
constexpr const char* kInvariant = R"({"op": "attention", "q_heads": 32, "kv_heads": 8,
    "head_dim": 128, "page_size": 16, "batch_invariant": true})";

std::filesystem::path example_model(const char* name) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../examples/models" /
         name;
}

std::vector<KernelSpec> best_guess(const Operation& operation, std::size_t bucket,
                                   const Target& target) {
  return operation.kernels(operation.candidates(bucket, target).at(0), target);
}

}  // namespace

TEST_CASE("portable attention compiles and fits on every other architecture", "[attention]") {
  const Target target = arch_target(GENERATE("sm_80", "sm_86", "sm_89", "sm_100", "sm_120"));
  for (const char* descriptor : {kLlama, kFp8Cache, kWide, kInvariant}) {
    const auto operation = make_operation(Json::parse(descriptor));
    for (const KernelSpec& spec : best_guess(*operation, 0, target)) {
      CAPTURE(target.arch, descriptor, spec.entry);
      CHECK(spec.shared_bytes <= target.shared_bytes_per_block);
      CHECK_FALSE(compile(render(spec), spec.entry, target.arch).cubin.empty());
    }
  }
}

TEST_CASE("narrow heads stay in registers with any group and feature", "[attention]") {
  const std::array descriptors = {
      R"({"op": "attention", "q_heads": 16, "kv_heads": 2, "head_dim": 64, "page_size": 16})",
      R"({"op": "attention", "q_heads": 14, "kv_heads": 2, "head_dim": 64, "page_size": 16})",
      R"({"op": "attention", "q_heads": 8, "kv_heads": 2, "head_dim": 64, "soft_cap": 30})",
      R"({"op": "attention", "q_heads": 16, "kv_heads": 2, "head_dim": 64, "page_size": 16,
          "batch_invariant": true})"};
  test::check_best_guesses(descriptors, arch_target("sm_90a"));
}

TEST_CASE("the widest values compile for Hopper in the largest blocks", "[attention]") {
  const Target target = arch_target("sm_90a");
  const std::array descriptors = {
      kFp8Cache, R"({"op": "attention", "q_heads": 4, "head_dim": 208, "kv_dtype": "fp8_e5m2"})"};
  test::check_best_guesses(descriptors, target);

  const auto operation =
      make_operation(Json::parse(R"({"op": "attention", "q_heads": 4, "head_dim": 200})"));
  Config three_warpgroups = operation->candidates(0, target).at(0);
  three_warpgroups.update({{"prefill_rows", 192}, {"prefill_keys", 32}, {"prefill_q_stages", 1}});
  const KernelSpec prefill = operation->kernels(three_warpgroups, target).at(1);
  REQUIRE(prefill.entry == "attention_prefill");
  CHECK_FALSE(compile(render(prefill), prefill.entry, target.arch).cubin.empty());
}

TEST_CASE("a config of one warpgroup may inherit the best guess's turns", "[attention]") {
  const Target target = arch_target("sm_90a");
  const auto operation = make_operation(Json::parse(kLlama));
  Config config = operation->candidates(0, target).at(0);
  REQUIRE(config.at("prefill_take_turns") == 1);
  config["prefill_rows"] = 64;
  CHECK_THAT(render(operation->kernels(config, target).at(1)),
             Catch::Matchers::ContainsSubstring("kTakeTurns = false"));
}

TEST_CASE("no offset overflows in a page of 2 GiB", "[attention]") {
  const auto operation = make_operation(Json::parse(
      R"({"op": "attention", "q_heads": 64, "kv_heads": 64, "head_dim": 256, "page_size": 65536})"));
  const Target target = arch_target("sm_90a");
  const KernelSpec decode = best_guess(*operation, 0, target).back();
  REQUIRE(decode.entry == "attention_decode");
  CHECK_THAT(compile(render(decode), decode.entry, target.arch).log,
             !Catch::Matchers::ContainsSubstring("warning"));
}

TEST_CASE("the example models' Hopper kernels stay pipelined and in registers", "[attention]") {
  const Target target = arch_target("sm_90a");
  std::set<std::string> sources;  // buckets and models share kernels
  for (const char* model : {"llama-3.1-8b.json", "qwen3-30b-a3b.json"}) {
    const ModelPlan deployment = plan_model(ModelConfig::load(example_model(model)), {});
    REQUIRE_FALSE(deployment.descriptors.empty());
    CHECK(deployment.unserved.empty());
    for (const Json& descriptor : deployment.descriptors) {
      const auto operation = make_operation(descriptor);
      const std::vector<Bucket> buckets = operation->buckets();
      for (std::size_t bucket = 0; bucket < buckets.size(); ++bucket) {
        for (const KernelSpec& spec : best_guess(*operation, bucket, target)) {
          const auto [source, is_new] = sources.insert(render(spec));
          if (!is_new) continue;
          CAPTURE(model, buckets[bucket].name, spec.entry);
          const KernelStats stats = compile(*source, spec.entry, target.arch).stats;
          CHECK(stats.spill_bytes == 0);
          CHECK_FALSE(stats.serialised);
        }
      }
    }
  }
}

}  // namespace kiln
