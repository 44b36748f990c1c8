#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "driver/context.h"
#include "runtime/kernel_provider.h"
#include "runtime/serving_plan.h"
#include "tests/support/scratch_folder.h"

namespace kiln {

TEST_CASE("mamba and short_conv compile without spills", "[mamba][short_conv]") {
  const Target target = arch_target(GENERATE("sm_80", "sm_86", "sm_90a", "sm_120"));
  const test::ScratchFolder folder;
  cache::Store store(folder.path() / "cache.db", [](const std::string& fault) { FAIL(fault); });
  std::vector<KernelSpec> specs;
  for (const char* descriptor : {
           R"({"op": "mamba", "version": 2, "heads": 128, "groups": 8, "gate": true,
               "norm_groups": 8})",
           R"({"op": "mamba", "version": 2, "dtype": "fp16", "state_dtype": "fp16", "heads": 24,
               "head_dim": 128, "state_dim": 256})",
           R"({"op": "mamba", "version": 1, "channels": 8192, "gate": true})",
           R"({"op": "short_conv", "channels": 10240})",
       }) {
    const auto operation = make_operation(Json::parse(descriptor));
    const std::vector<KernelSpec> own = plan_serving(store, *operation, target).specs;
    specs.insert(specs.end(), own.begin(), own.end());
  }
  const KernelSet set = KernelProvider(store).provide(specs, target, {{"op", "test"}});
  REQUIRE(set.binaries.size() >= 11);
  for (const KernelBinary& binary : set.binaries) {
    INFO(binary.entry << " on " << target.arch);
    CHECK(binary.spill_bytes == 0);
    CHECK_FALSE(binary.serialised);
  }
}

}  // namespace kiln
