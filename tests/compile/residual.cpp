#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "driver/context.h"
#include "runtime/kernel_provider.h"
#include "runtime/serving_plan.h"
#include "tests/support/scratch_folder.h"

namespace kiln {

TEST_CASE("the residual operations compile without spills", "[residual]") {
  const Target target = arch_target(GENERATE("sm_80", "sm_90a", "sm_120"));
  const test::ScratchFolder folder;
  cache::Store store(folder.path() / "cache.db", [](const std::string& fault) { FAIL(fault); });
  std::vector<KernelSpec> specs;
  for (const char* descriptor : {
           R"({"op": "attn_res", "hidden": 7168})",
           R"({"op": "attn_res_summary", "hidden": 7168})",
           R"({"op": "mhc", "hidden": 7168, "fp8_scales": "exact"})",
           R"({"op": "mhc", "dtype": "fp16", "hidden": 4096, "single_pass": true})",
           R"({"op": "hyper_connection", "hidden": 2560, "rank": 320})",
       }) {
    const auto operation = make_operation(Json::parse(descriptor));
    const std::vector<KernelSpec> own = plan_serving(store, *operation, target).specs;
    specs.insert(specs.end(), own.begin(), own.end());
  }
  const KernelSet set = KernelProvider(store).provide(specs, target, {{"op", "test"}});
  REQUIRE(set.binaries.size() >= 10);
  for (const KernelBinary& binary : set.binaries) {
    INFO(binary.entry << " on " << target.arch);
    CHECK(binary.spill_bytes == 0);
  }
}

}  // namespace kiln
