#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "driver/context.h"
#include "ops/operation.h"
#include "runtime/kernel_provider.h"
#include "tests/support/scratch_folder.h"

namespace kiln {

TEST_CASE("gemm's least and largest tiles compile without spills", "[gemm]") {
  const Target target = arch_target(GENERATE("sm_80", "sm_90a", "sm_120"));
  const test::ScratchFolder folder;
  cache::Store store(folder.path() / "cache.db", [](const std::string& fault) { FAIL(fault); });
  std::vector<KernelSpec> specs;
  for (
      const char* descriptor : {
          R"({"op": "gemm", "inputs": 4096, "outputs": 4096, "bias": true, "residual": true})",
          R"({"op": "gemm", "dtype": "fp16", "inputs": 7168, "outputs": 256, "out_dtype": "fp32"})",
          R"({"op": "gemm", "inputs": 7168, "outputs": 2304, "activation": "swiglu",
               "weights": "fp8_block128", "x_dtype": "fp8_e4m3"})",
      }) {
    const auto operation = make_operation(Json::parse(descriptor));
    for (const std::size_t bucket : {std::size_t{0}, operation->buckets().size() - 1}) {
      const std::vector<KernelSpec> own =
          operation->kernels(operation->candidates(bucket, target).front(), target);
      specs.insert(specs.end(), own.begin(), own.end());
    }
  }
  const KernelSet set = KernelProvider(store).provide(specs, target, {{"op", "test"}});
  REQUIRE(set.binaries.size() >= 6);
  for (const KernelBinary& binary : set.binaries) {
    INFO(binary.entry << " on " << target.arch);
    CHECK(binary.spill_bytes == 0);
    CHECK(!binary.serialised);
  }
}

}  // namespace kiln
