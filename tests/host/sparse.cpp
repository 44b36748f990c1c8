// Descriptors, arguments, references and pre-warming of sparse attention's operations.
#include <kiln/sparse.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cmath>

#include "deploy/model_plan.h"
#include "reference/indexer.cuh"
#include "reference/top_k.cuh"
#include "tests/host/family_checks.h"
#include "tests/support/refusal.h"
#include "tests/support/sparse_descriptors.h"

namespace kiln::test {
namespace {

using fake::kDevice;
using fake::Tensors;

bool plans(const char* config, const ModelOptions& options, const char* descriptor) {
  const ModelPlan plan = plan_model(ModelConfig::parse(config), options);
  return std::ranges::count(plan.descriptors, make(descriptor)->descriptor()) == 1;
}

constexpr const char* kMiniMax = R"({"hidden_size": 6144, "num_attention_heads": 64,
  "num_key_value_heads": 4, "head_dim": 128, "sparse_attention_config": {
  "sparse_attention_freq": [0, 1], "sparse_block_size": 128, "sparse_num_index_heads": 4,
  "sparse_index_dim": 128, "sparse_topk_blocks": 16, "sparse_local_block": 1}})";

}  // namespace

TEST_CASE("every top-k has a config for each bucket", "[top_k]") {
  for (const char* descriptor : kTopKs) check_served_everywhere(*make(descriptor));
  check_served_everywhere(*make(kTopKs[1], R"({"heads": 1024})"));
  CHECK_REFUSED(make(kTopKs[0], R"({"top_k": 4097})"), unsupported("top_k", "4096"));
  CHECK_REFUSED(make(kTopKs[0], R"({"top_k": 0})"), invalid("top_k"));
}

TEST_CASE("top-k stages as much of a few rows as shared memory holds", "[top_k]") {
  const auto operation = make(kTopKs[1]);
  const auto staged = [&](std::size_t bucket, const char* arch) {
    return operation->candidates(bucket, arch_target(arch)).front().at("staged_vectors").get<int>();
  };
  CHECK(staged(0, "sm_86") > 0);
  CHECK(staged(0, "sm_86") < staged(0, "sm_80"));
  CHECK(staged(operation->buckets().size() - 1, "sm_90a") == 0);

  const Target hopper = arch_target("sm_90a");
  Config config = operation->candidates(0, hopper).front();
  config["threads"] = 128;
  CHECK_REFUSED(operation->kernels(config, hopper), invalid("staged_vectors", "row_blocks"));
}

TEST_CASE_METHOD(Tensors, "top-k takes a block table just when it lists slots", "[top_k]") {
  kiln_top_k_args args{.scores = make(kFloat32, {5, 1, 4000}),
                       .indices = make(kInt32, {5, 1, 513})};
  const auto columns = test::make(kTopKs[1]);
  const auto slots = test::make(kTopKs[1], R"({"page_size": 16})");
  check_accepted(*columns, &args);
  CHECK_REFUSED(slots->validate(&args, kDevice), invalid("q_starts"));
  args.q_starts = make(kInt32, {3});
  args.block_table = make(kInt64, {2, 250});
  check_accepted(*slots, &args);
  CHECK_REFUSED(columns->validate(&args, kDevice), invalid("q_starts", "page_size"));
  args.lens = make(kInt32, {4});
  CHECK_REFUSED(slots->validate(&args, kDevice), invalid("lens", "tokens = 5"));
  args.scores = make(kFloat32, {5, 1, 4001});
  CHECK_REFUSED(slots->validate(&args, kDevice), invalid("scores", "16 bytes"));
}

TEST_CASE("the top-k reference prefers low columns and passes NaN over", "[top_k][reference]") {
  const std::vector<float> scores = {NAN, -0.0F, 0, INFINITY, -1, 0, -INFINITY, 0, 9};
  const int length = 8;
  const auto listed = [&](int top_k) {
    std::vector<int> columns(top_k);
    reference::list_top_k({1, scores.data(), 0, &length, top_k, columns.data()}, 0);
    std::ranges::sort(columns);
    return columns;
  };
  CHECK(listed(3) == std::vector{1, 2, 3});
  CHECK(listed(8) == std::vector{-1, -1, 1, 2, 3, 4, 5, 7});
}

TEST_CASE("every indexer has a config for each bucket", "[indexer]") {
  for (const char* descriptor : kIndexers) check_served_everywhere(*make(descriptor));
  check_served_everywhere(*make(kIndexers[2], R"({"q_heads": 64})"));
  CHECK_REFUSED(make(kIndexers[0], R"({"q_heads": 65})"), unsupported("q_heads", "64"));
  CHECK_REFUSED(make(kIndexers[0], R"({"head_dim": 80})"), unsupported("head_dim", "32"));
  CHECK_REFUSED(make(kIndexers[0], R"({"sparse_block": 128})"), unsupported("kv_dtype"));
  CHECK_REFUSED(make(kIndexers[0], R"({"open_block": true})"), invalid("open_block", "key_tokens"));
  CHECK_REFUSED(make(kIndexers[0], R"({"local_blocks": 1})"), invalid("local_blocks"));
  CHECK_REFUSED(make(kIndexers[2], R"({"sparse_block": 4})"), unsupported("sparse_block"));
  CHECK_REFUSED(make(kIndexers[2], R"({"key_tokens": 4})"), unsupported("key_tokens"));
}

TEST_CASE_METHOD(Tensors, "the indexer takes what its kind of score needs", "[indexer]") {
  kiln_indexer_args args{.q = bf16({5, 4, 128}),
                         .k = bf16({9, 16, 128}),
                         .weights = make(kFloat32, {5, 4}),
                         .q_starts = make(kInt32, {3}),
                         .kv_lens = make(kInt32, {2}),
                         .block_table = make(kInt32, {2, 4}),
                         .scores = make(kFloat32, {5, 1, 68}),
                         .lens = make(kInt32, {5})};
  const auto summed = test::make(kIndexers[1]);
  const auto by_block = test::make(kIndexers[2]);
  const auto fp8 = test::make(kIndexers[1], R"({"kv_dtype": "fp8_e4m3"})");
  check_accepted(*summed, &args);
  CHECK_REFUSED(by_block->validate(&args, kDevice), invalid("weights", "sparse_block"));
  args.weights = nullptr;
  CHECK_REFUSED(by_block->validate(&args, kDevice), invalid("scores", "heads = 4"));
  args.q = make(kFloat8E4m3, {5, 4, 128});
  args.k = make(kFloat8E4m3, {9, 16, 128});
  CHECK_REFUSED(fp8->validate(&args, kDevice), invalid("k_scale"));
  args.k_scale = make(kFloat32, {9, 16});
  check_accepted(*fp8, &args);
}

TEST_CASE("the indexer's reference sums positive parts, or takes the best key",
          "[indexer][reference]") {
  using namespace reference;
  // Heads (1, 0) and (0, 1) meet keys (2, -3) and (5, 1), of which the second has a scale of 2.
  std::vector<Vector<Bits>> rows(4);
  const std::array<float, 8> values = {1, 0, 0, 1, 2, -3, 5, 1};
  for (int i = 0; i < 8; ++i) rows[i / 2].values[i % 2] = narrow<true>(values.at(i));
  const std::array<IndexKey, 2> keys = {{{0, 1}, {8, 2}}};
  IndexQuery query{.keys = 2};
  const std::array<float, 2> weights = {0.5F, -1};
  JudgeScoresParams params{.q = rows.data(),
                           .q_layout = {1, 2, 8, 16, 8},
                           .k = &rows[2],
                           .keys = keys.data(),
                           .queries = &query,
                           .weights = weights.data()};
  CHECK(index_score<true>(params, 0, 0, 0).value == 1);
  CHECK(index_score<true>(params, 0, 0, 1).value == 3);
  params.block_keys = 2;
  CHECK(index_score<true>(params, 0, 1, 0).value == 2);
  query.keys = 1;
  CHECK(index_score<true>(params, 0, 1, 0).value == -3);
}

TEST_CASE("each model's indexer is derived from its config", "[indexer][deploy]") {
  const char* deepseek = R"({"hidden_size": 7168, "num_attention_heads": 128, "kv_lora_rank": 512,
    "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "index_topk": 2048,
    "index_n_heads": 64, "index_head_dim": 128})";
  for (const char* descriptor : {kIndexers[0], kIndexers[3], kTopKs[0]}) {
    CHECK(plans(deepseek, {.tensor_parallel = 8}, descriptor));
  }

  const char* qwen = R"({"hidden_size": 2560, "num_attention_heads": 24, "num_key_value_heads": 2,
    "head_dim": 256, "layer_types": ["qwen_sparse_attention"], "indexer_n_heads": 4,
    "indexer_head_dim": 128, "indexer_budget": 2048, "indexer_compress_ratio": 4})";
  for (const char* descriptor : {kIndexers[1], kTopKs[1], R"({"op": "attention", "q_heads": 12,
         "kv_heads": 1, "head_dim": 256, "page_size": 64, "sparse_block": 4})"}) {
    CHECK(plans(qwen, {.tensor_parallel = 2, .page_size = 64}, descriptor));
  }
  CHECK(plans(qwen, {.page_size = 64}, kSweptPrefills[0]));

  CHECK(plans(kMiniMax, {}, kIndexers[2]));
  CHECK(plans(kMiniMax, {}, kTopKs[2]));
  CHECK(plans(kMiniMax, {.tensor_parallel = 8}, R"({"op": "top_k", "top_k": 16})"));
  CHECK(plans(kMiniMax, {.tensor_parallel = 2}, R"({"op": "indexer", "q_heads": 2, "page_size": 16,
                                                    "sparse_block": 128, "local_blocks": 1})"));
}

TEST_CASE("the sparse prefill serves what it can and names the rest", "[sparse_prefill]") {
  for (const char* descriptor : kSparsePrefills) check_served_everywhere(*make(descriptor));
  for (const char* descriptor : kSweptPrefills) {
    check_served_everywhere(*make(descriptor));
    CHECK(make(descriptor)->workspace_bytes({.max_tokens = 4096}, arch_target("sm_90a")) == 0);
  }
  CHECK_REFUSED(make(kSparsePrefills[0], R"({"head_dim": 96})"),
                unsupported("head_dim", "attention"));
  CHECK_REFUSED(make(kSparsePrefills[0], R"({"sparse_block": 1025})"),
                unsupported("sparse_block", "1024"));
  CHECK(plans(kMiniMax, {}, kSparsePrefills[0]));
  CHECK_FALSE(plans(kMiniMax, {.kv_dtype = "fp8_e4m3"}, kSparsePrefills[0]));
}

TEST_CASE_METHOD(Tensors, "the two-phase prefill takes at most top_k blocks", "[sparse_prefill]") {
  kiln_sparse_prefill_args args{.q = bf16({5, 3, 128}),
                                .k = bf16({900, 3, 128}),
                                .v = bf16({900, 3, 128}),
                                .out = bf16({5, 3, 128}),
                                .q_starts = make(kInt32, {2}),
                                .kv_starts = make(kInt32, {2}),
                                .selected_blocks = make(kInt32, {5, 3, 4})};
  const auto operation = test::make(kSparsePrefills[2]);
  check_accepted(*operation, &args);
  args.selected_blocks = make(kInt32, {5, 3, 5});
  CHECK_REFUSED(operation->validate(&args, kDevice), invalid("selected_blocks", "top_k, 4"));
}

}  // namespace kiln::test
