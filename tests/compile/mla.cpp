#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <initializer_list>

#include "compiler/compiler.h"
#include "driver/context.h"
#include "ops/families.h"
#include "reference/mla_problem.h"
#include "render/render.h"

namespace kiln {
namespace {

constexpr const char* kDense = R"({"op": "mla", "q_heads": 128})";
constexpr const char* kSparseGroups = R"({"op": "mla", "q_heads": 64, "top_k": 2048,
    "page_size": 64, "kv_dtype": "fp8_e4m3", "kv_scales": "group"})";
constexpr const char* kInvariantFp8 = R"({"op": "mla", "dtype": "fp16", "q_heads": 20,
    "page_size": 7, "kv_dtype": "fp8_e4m3", "batch_invariant": true})";
constexpr const char* kEnds = R"({"op": "mla", "q_heads": 128, "latent_dim": 448, "top_k": 1024,
    "extra_top_k": 128, "sinks": true, "q_norm": true, "rotate_q": true, "unrotate_out": true,
    "out_dtype": "fp8_e4m3"})";
constexpr const char* kInvariantFp8Ends = R"({"op": "mla", "q_heads": 64, "latent_dim": 448,
    "top_k": 512, "top_k_lens": true, "page_size": 64, "extra_top_k": 128, "sinks": true,
    "kv_dtype": "fp8_e4m3", "kv_scales": "group", "q_norm": true, "rotate_q": true,
    "unrotate_out": true, "out_dtype": "fp8_e4m3", "batch_invariant": true})";

void check_compiles(const KernelSpec& spec, const Target& target) {
  INFO(spec.entry << " on " << target.arch);
  CHECK(spec.shared_bytes <= target.shared_bytes_per_block);
  const KernelStats stats = compile(render(spec), spec.entry, target.arch).stats;
  CHECK(stats.spill_bytes == 0);
  CHECK_FALSE(stats.serialised);
}

void check_best_guesses(std::initializer_list<const char*> descriptors, const Target& target) {
  for (const char* descriptor : descriptors) {
    INFO(descriptor);
    const auto operation = mla::make_operation(Json::parse(descriptor));
    std::vector<KernelSpec> checked;
    // Of few decodes and of many, which may take different kernels.
    for (const std::size_t bucket : {0, 1}) {
      const Config best = operation->candidates(bucket, target).front();
      for (const KernelSpec& spec : operation->kernels(best, target)) {
        if (std::ranges::count(checked, spec) == 0)
          check_compiles(checked.emplace_back(spec), target);
      }
    }
  }
}

}  // namespace

TEST_CASE("portable MLA compiles without spills on every other architecture", "[mla]") {
  check_best_guesses(
      {R"({"op": "mla", "q_heads": 16})", kSparseGroups, kInvariantFp8, kInvariantFp8Ends},
      arch_target(GENERATE("sm_80", "sm_86", "sm_89", "sm_100", "sm_120")));
}

TEST_CASE("MLA on Hopper stays pipelined and in registers with every loader", "[mla]") {
  check_best_guesses(
      {kDense, R"({"op": "mla", "q_heads": 16})", kEnds, kInvariantFp8Ends, kSparseGroups,
       kInvariantFp8, R"({"op": "mla", "q_heads": 128, "top_k": 2048})",
       R"({"op": "mla", "q_heads": 40, "page_size": 480, "batch_invariant": true})"},
      arch_target("sm_90a"));
}

TEST_CASE("the MLA reference compiles", "[mla]") {
  for (const KernelSpec& spec : reference::mla_kernels(
           mla::parse_descriptor(Json::parse(GENERATE(kSparseGroups, kInvariantFp8Ends))))) {
    check_compiles(spec, arch_target("sm_90a"));
  }
}

}  // namespace kiln
