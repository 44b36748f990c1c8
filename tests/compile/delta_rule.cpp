#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <set>

#include "compiler/compiler.h"
#include "driver/context.h"
#include "reference/problem.h"
#include "render/render.h"

namespace kiln {
namespace {

constexpr const char* kKda = R"({"op": "delta_rule", "heads": 32, "head_dim": 128})";
constexpr const char* kKimiLayer = R"({"op": "delta_rule", "heads": 32, "head_dim": 128,
    "gate": "softplus", "conv_taps": 4, "out_norm": "sigmoid"})";
constexpr const char* kQwenLayer = R"({"op": "delta_rule", "heads": 16, "value_heads": 32,
    "head_dim": 128, "decay": "head", "gate": "softplus", "conv_taps": 4, "out_norm": "silu",
    "draft_tokens": 3})";

// Returns the bytes that it spills.
int check_compiles(const KernelSpec& spec, const Target& target) {
  CHECK(spec.shared_bytes <= target.shared_bytes_per_block);
  return compile(render(spec), spec.entry, target.arch).stats.spill_bytes;
}

}  // namespace

TEST_CASE("the delta rule's best guesses stay in registers on Hopper", "[delta_rule]") {
  const char* descriptor = GENERATE(kKda, kKimiLayer, kQwenLayer);
  const Target target = arch_target("sm_90a");
  const auto operation = make_operation(Json::parse(descriptor));
  std::set<std::string> sources;
  for (std::size_t bucket = 0; bucket < operation->buckets().size(); ++bucket) {
    const Config best = operation->candidates(bucket, target).front();
    for (const KernelSpec& spec : operation->kernels(best, target)) {
      INFO(descriptor << best.dump() << spec.entry);
      if (sources.insert(render(spec)).second) CHECK(check_compiles(spec, target) == 0);
    }
  }
}

TEST_CASE("the delta rule compiles for every other architecture", "[delta_rule]") {
  const Target target = arch_target(GENERATE("sm_80", "sm_86", "sm_89", "sm_100", "sm_120"));
  for (const char* descriptor : {kKda, kQwenLayer}) {
    const auto operation = make_operation(Json::parse(descriptor));
    const Config best = operation->candidates(0, target).front();
    for (const KernelSpec& spec : operation->kernels(best, target)) {
      INFO(descriptor << spec.entry << " on " << target.arch);
      check_compiles(spec, target);
    }
  }
}

TEST_CASE("the delta rule's reference compiles", "[delta_rule]") {
  for (const KernelSpec& spec : reference_kernels(*make_operation(Json::parse(kQwenLayer)))) {
    check_compiles(spec, arch_target("sm_90a"));
  }
}

}  // namespace kiln
