#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "driver/context.h"
#include "runtime/kernel_provider.h"
#include "runtime/serving_plan.h"
#include "tests/support/scratch_folder.h"

namespace kiln {

TEST_CASE("append and merge compile without spills, with and without FP8 instructions",
          "[append][merge]") {
  const Target target = arch_target(GENERATE("sm_80", "sm_89", "sm_90a", "sm_120"));
  const test::ScratchFolder folder;
  cache::Store store(folder.path() / "cache.db", [](const std::string& fault) { FAIL(fault); });
  std::vector<KernelSpec> specs;
  for (const char* descriptor : {
           R"({"op": "append", "kv_heads": 5, "head_dim": 8, "value_dim": 1024})",
           R"({"op": "append", "dtype": "fp16", "kv_heads": 3, "head_dim": 80, "page_size": 5,
               "kv_dtype": "fp8_e5m2", "rope_dim": 48})",
           R"({"op": "append", "kv_heads": 1, "head_dim": 64, "value_dim": 512, "page_size": 64,
               "kv_dtype": "fp8_e4m3", "kv_scales": "group", "rope_dim": 64,
               "rope_interleaved": true})",
           R"({"op": "append", "kv_heads": 1, "head_dim": 64, "value_dim": 448,
               "kv_dtype": "fp8_e4m3", "kv_scales": "group"})",
           R"({"op": "merge", "q_heads": 7, "value_dim": 1024})",
       }) {
    const auto operation = make_operation(Json::parse(descriptor));
    const std::vector<KernelSpec> own = plan_serving(store, *operation, target).specs;
    specs.insert(specs.end(), own.begin(), own.end());
  }
  const KernelSet set = KernelProvider(store).provide(specs, target, {{"op", "test"}});
  REQUIRE(set.binaries.size() >= 4);
  for (const KernelBinary& binary : set.binaries) {
    INFO(binary.entry << " on " << target.arch);
    CHECK(binary.spill_bytes == 0);
  }
}

}  // namespace kiln
