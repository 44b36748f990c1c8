#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <string>
#include <vector>

#include "driver/context.h"
#include "ops/attention/tiles.h"
#include "ops/operation.h"
#include "runtime/serving_plan.h"

namespace kiln {
namespace {

std::vector<int> head_dims(int step) {
  std::vector<int> dims;
  for (int dim = 32; dim <= 256; dim += step) dims.push_back(dim);
  dims.push_back(512);
  return dims;
}

}  // namespace

TEST_CASE("every attention head dim has a legal candidate in every bucket", "[attention]") {
  const Target target = arch_target(GENERATE("sm_80", "sm_86", "sm_87", "sm_89", "sm_90a", "sm_100",
                                             "sm_103", "sm_110", "sm_120", "sm_121"));
  const char* format = GENERATE("{}", R"({"kv_dtype": "fp8_e4m3"})", R"({"kv_dtype": "fp8_e5m2"})",
                                R"({"kv_dtype": "fp8_e4m3", "kv_scales": "token"})",
                                R"({"kv_dtype": "fp8_e5m2", "kv_scales": "token"})",
                                R"({"kv_dtype": "fp8_e4m3", "dtype": "fp8_e4m3"})");
  const char* mode = GENERATE("{}", R"({"batch_invariant": true})", R"({"sparse_block": 64})");

  Json descriptor = {{"op", "attention"}, {"q_heads", 32}, {"kv_heads", 8}, {"page_size", 16}};
  descriptor.update(Json::parse(format));
  descriptor.update(Json::parse(mode));
  for (const int head_dim : head_dims(descriptor.contains("kv_dtype") ? 16 : 8)) {
    descriptor["head_dim"] = head_dim;
    INFO(descriptor.dump() << " on " << target.arch);
    CHECK_NOTHROW(check_supported(*make_operation(descriptor), target));
  }
}

TEST_CASE("the decode grid has whole teams, and leaves few SMs idle", "[attention]") {
  attention::Descriptor descriptor;
  descriptor.kv_heads = GENERATE(1, 2, 3, 8, 12, 32);
  descriptor.sparse_block = GENERATE(0, 64);
  const attention::DecodeTiles tiles{.heads = 1, .blocks_per_sm = 1};
  const int team = attention::team_blocks(descriptor, tiles);
  CHECK(descriptor.kv_heads % team == 0);
  for (int sms = 4; sms <= 200; ++sms) {
    CAPTURE(descriptor.kv_heads, descriptor.sparse_block, sms);
    const int blocks = attention::decode_blocks(descriptor, tiles, sms);
    CHECK(blocks % team == 0);
    CHECK(blocks <= sms);
    CHECK((sms - blocks < team || sms - blocks <= sms / 16));
  }
}

}  // namespace kiln
