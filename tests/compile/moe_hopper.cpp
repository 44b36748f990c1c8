#include <catch2/matchers/catch_matchers_string.hpp>

#include "tests/compile/best_guesses.h"

namespace kiln {
namespace {

constexpr const char* kDeepSeekShard = R"({"op": "moe", "experts": 256, "top_k": 8, "hidden": 7168,
    "intermediate": 256, "weights": "fp8_block128", "shared_experts": 1})";
constexpr const char* kGptOss = R"({"op": "moe", "experts": 128, "top_k": 4, "hidden": 2880,
    "intermediate": 2880, "weights": "mxfp4", "activation": "clamped_swiglu", "bias": true,
    "gate_up_layout": "interleaved"})";

Config best_guess(const Operation& operation, int tokens) {
  const std::size_t bucket = operation.bucket_for({.max_tokens = tokens});
  return operation.candidates(bucket, arch_target("sm_90a")).front();
}

}  // namespace

TEST_CASE("MoE's Hopper best guesses compile without spills", "[moe]") {
  constexpr const char* kDescriptors[] = {kDeepSeekShard, kGptOss};
  test::check_best_guesses(kDescriptors, arch_target("sm_90a"));
}

TEST_CASE("the FP8 token path stays in registers at the widths of real models", "[moe]") {
  const Target target = arch_target("sm_90a");
  Json descriptor = {{"op", "moe"}, {"experts", 160}, {"top_k", 8}};
  descriptor["weights"] = GENERATE("fp8_block128", "fp8_channel");
  for (const auto& [hidden, intermediate] : {std::pair{7168, 2048}, {7168, 1024}, {5120, 1536}}) {
    descriptor.update({{"hidden", hidden}, {"intermediate", intermediate}});
    const auto operation = make_operation(descriptor);
    for (const KernelSpec& spec : operation->kernels(best_guess(*operation, 1), target)) {
      INFO(descriptor.dump());
      REQUIRE(spec.entry == "moe_token");
      CHECK(compile(render(spec), spec.entry, target.arch).stats.spill_bytes == 0);
    }
  }
}

TEST_CASE("a record that names the token path's retired field still serves", "[moe]") {
  const Target target = arch_target("sm_90a");
  const auto operation = make_operation(Json::parse(kDeepSeekShard));
  Config recorded = best_guess(*operation, 1);
  recorded["token_prefetch_rounds"] = 0;
  const bool same =
      operation->kernels(recorded, target) == operation->kernels(best_guess(*operation, 1), target);
  CHECK(same);
}

TEST_CASE("a product too wide for a block's first registers is refused, not compiled",
          "[moe][gemm]") {
  const Target target = arch_target("sm_90a");
  Json moe = Json::parse(
      R"({"op": "moe", "experts": 8, "top_k": 2, "hidden": 1024, "intermediate": 1024})");
  const auto both_projections = [](const char* text) {
    const Json fields = Json::parse(text);
    Json both = {{"token_tile", fields.at("token_step")}};
    for (const auto& [field, value] : fields.items())
      both["up_" + field] = both["down_" + field] = value;
    return both;
  };
  const auto check_refused = [&](const Json& descriptor, const Json& changes) {
    const auto operation = make_operation(descriptor);
    Config config = best_guess(*operation, 4096);
    config.update(changes);
    CHECK_THROWS_WITH(operation->kernels(config, target),
                      Catch::Matchers::ContainsSubstring("registers"));
  };
  check_refused(moe, both_projections(R"({"token_step": 208, "warpgroups": 1, "weight_rows": 64,
      "blocks_per_sm": 2, "stages": 2, "multicast": 0})"));
  moe["weights"] = "mxfp4";
  check_refused(moe, both_projections(R"({"token_step": 200, "warpgroups": 3, "weight_rows": 192,
      "batch_depth": 16, "depth": 64})"));
  check_refused(Json::parse(R"({"op": "gemm", "inputs": 4096, "outputs": 6144})"),
                Json::parse(R"({"upright": 1, "warpgroups": 3, "token_tile": 192, "token_step": 192,
      "weight_rows": 208, "depth": 64, "stages": 0, "multicast": 0})"));
}

TEST_CASE("the down projection takes stripes only where L2 can hold them", "[moe]") {
  const auto operation = make_operation(Json::parse(kDeepSeekShard));
  CHECK(best_guess(*operation, 128).at("down_stripe_mb") == 0);
  CHECK(best_guess(*operation, 1024).at("down_stripe_mb") > 0);
  CHECK(best_guess(*operation, 8192).at("down_stripe_mb") == 0);

  Config config = best_guess(*operation, 1024);
  config["up_stripe_mb"] = 8;
  CHECK_THROWS(operation->kernels(config, arch_target("sm_90a")));
}

TEST_CASE("two blocks of the combine fit beside a striped down projection", "[moe]") {
  const Target target = arch_target("sm_90a");
  const auto operation = make_operation(Json::parse(kDeepSeekShard));
  const std::vector<KernelSpec> specs = operation->kernels(best_guess(*operation, 1024), target);
  const KernelSpec& combine = specs.at(1);
  const KernelSpec& down = specs.at(specs.size() - 2);  // its quantiser is last
  const auto registers = [&](const KernelSpec& spec) {
    const KernelStats stats = compile(render(spec), spec.entry, target.arch).stats;
    CHECK(stats.spill_bytes == 0);
    return (stats.registers + 7) / 8 * 8 * spec.threads;
  };
  CHECK(registers(down) + 2 * registers(combine) <= 65536);
  constexpr int kReservedBytes = 1024;  // of each block
  CHECK(down.shared_bytes + 2 * kReservedBytes <= target.shared_bytes_per_block);
}

}  // namespace kiln
