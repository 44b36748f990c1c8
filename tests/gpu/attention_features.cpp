// Every head dim class, GQA ratio, page size and feature of attention, on the edge workloads. Each
// descriptor combines several, since compiling is what takes the time.
#include "tests/gpu/cases.h"

namespace kiln::test {

TEST_CASE_METHOD(GpuFixture, "attention is right with every feature", "[attention][features]") {
  const std::vector<Json> descriptors = attention_descriptors({
      // Shapes and pages.
      R"({"q_heads": 40, "kv_heads": 8, "head_dim": 128, "page_size": 480})",
      R"({"q_heads": 24, "kv_heads": 4, "head_dim": 96, "page_size": 1})",
      R"({"q_heads": 71, "kv_heads": 1, "head_dim": 64, "page_size": 16})",
      R"({"q_heads": 64, "kv_heads": 4, "head_dim": 128, "page_size": 64, "causal": false})",
      R"({"q_heads": 12, "kv_heads": 1, "head_dim": 112, "page_size": 1056, "dtype": "fp16"})",
      R"({"q_heads": 14, "kv_heads": 2, "head_dim": 64, "page_size": 16, "soft_cap": 30})",
      R"({"q_heads": 3, "head_dim": 192, "value_dim": 128})",
      R"({"q_heads": 16, "kv_heads": 2, "head_dim": 256, "page_size": 256})",
      R"({"q_heads": 8, "kv_heads": 2, "head_dim": 512, "page_size": 16})",
      R"({"q_heads": 5, "head_dim": 40, "page_size": 3, "dtype": "fp16", "causal": false,
          "alibi": true})",
      // Position masks and biases.
      R"({"q_heads": 28, "kv_heads": 4, "head_dim": 128, "window": 4, "dtype": "fp16"})",
      R"({"q_heads": 16, "kv_heads": 2, "head_dim": 64, "page_size": 16, "window": 128,
          "sinks": true})",
      R"({"q_heads": 4, "kv_heads": 2, "head_dim": 256, "page_size": 16, "window": 500,
          "soft_cap": 50})",
      R"({"q_heads": 10, "kv_heads": 2, "head_dim": 128, "page_size": 16, "chunk": 200})",
      R"({"q_heads": 6, "kv_heads": 2, "head_dim": 80, "page_size": 32, "alibi": true,
          "soft_cap": 5, "sinks": true, "dtype": "fp16"})",
      R"({"q_heads": 7, "kv_heads": 1, "head_dim": 32, "page_size": 1, "chunk": 7, "alibi": true})",
      // Trees and selected blocks.
      R"({"q_heads": 8, "kv_heads": 2, "head_dim": 128, "page_size": 16, "tree_mask": true})",
      R"({"q_heads": 10, "kv_heads": 2, "head_dim": 64, "tree_mask": true, "sinks": true,
          "soft_cap": 30, "kv_dtype": "fp8_e4m3"})",
      R"({"q_heads": 32, "kv_heads": 2, "head_dim": 128, "page_size": 64, "sparse_block": 128})",
      R"({"q_heads": 24, "kv_heads": 2, "head_dim": 256, "page_size": 16, "sparse_block": 4,
          "sinks": true, "kv_dtype": "fp8_e4m3"})",
      R"({"q_heads": 6, "kv_heads": 3, "head_dim": 72, "sparse_block": 37, "causal": false,
          "alibi": true, "dtype": "fp16"})",
      // FP8 caches.
      R"({"q_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16, "kv_dtype": "fp8_e4m3"})",
      R"({"q_heads": 14, "kv_heads": 2, "head_dim": 80, "page_size": 3, "kv_dtype": "fp8_e5m2",
          "dtype": "fp16", "window": 100, "sinks": true})",
      R"({"q_heads": 12, "kv_heads": 2, "head_dim": 128, "page_size": 16, "kv_dtype": "fp8_e4m3",
          "kv_scales": "token", "dtype": "fp16"})",
      R"({"q_heads": 4, "kv_heads": 2, "head_dim": 192, "value_dim": 128, "kv_dtype": "fp8_e5m2",
          "kv_scales": "token", "soft_cap": 20})",
      R"({"q_heads": 8, "kv_heads": 4, "head_dim": 256, "page_size": 16, "kv_dtype": "fp8_e4m3"})",
      R"({"q_heads": 2, "head_dim": 208, "kv_dtype": "fp8_e5m2", "dtype": "fp16"})",
      // FP8 queries.
      R"({"q_heads": 8, "kv_heads": 2, "head_dim": 128, "dtype": "fp8_e4m3"})",
      R"({"q_heads": 10, "kv_heads": 2, "head_dim": 64, "page_size": 16, "dtype": "fp8_e4m3",
          "out_dtype": "fp16", "window": 300, "sinks": true})",
      R"({"q_heads": 4, "kv_heads": 2, "head_dim": 256, "page_size": 256, "dtype": "fp8_e4m3",
          "causal": false, "soft_cap": 30})",
      // Fixed cuts.
      R"({"q_heads": 12, "kv_heads": 2, "head_dim": 96, "page_size": 16, "batch_invariant": true,
          "chunk": 3000, "sinks": true})",
  });
  check_cases(*this, descriptors, Coverage::kBothTiers, [&](const Subject& subject, std::size_t) {
    check_configs(subject, edge_workloads(*subject.operation));
  });
}

TEST_CASE_METHOD(GpuFixture, "three warpgroups take wide values in two products", "[attention]") {
  const std::vector<Json> descriptors = attention_descriptors({
      R"({"q_heads": 4, "kv_heads": 2, "head_dim": 200})",
      R"({"q_heads": 4, "kv_heads": 2, "head_dim": 208, "dtype": "fp8_e4m3"})",
  });
  for (const Json& descriptor : descriptors) {
    Subject wide = subject(descriptor, Coverage::kServing);
    wide.configs.resize(1);
    wide.configs.front().update({{"prefill_rows", 192},
                                 {"prefill_keys", 32},
                                 {"prefill_q_stages", 1},
                                 {"prefill_kv_stages", 2}});
    compile({wide});
    check_configs(wide, edge_workloads(*wide.operation));
  }
}

}  // namespace kiln::test
