// Descriptors, arguments, references and pre-warming of the expert placement and the row gather.
#include <kiln/placement.h>
#include <kiln/row_gather.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <random>
#include <set>

#include "deploy/model_plan.h"
#include "reference/ngram_hash.h"
#include "reference/placement_plan.h"
#include "tests/host/family_checks.h"
#include "tests/support/refusal.h"
#include "tests/support/serving_descriptors.h"

namespace kiln::test {
namespace {

using Catch::Matchers::ContainsSubstring;
using fake::kDevice;
using fake::Tensors;
using reference::PlacementInputs;
using reference::PlacementOutputs;
using Ids = std::vector<std::int64_t>;

constexpr const char* kKimi = R"({"hidden_size": 7168, "num_attention_heads": 56,
  "num_experts": 896, "num_experts_per_token": 16, "moe_intermediate_size": 3072,
  "hidden_act": "situ"})";
constexpr const char* kQwen = R"({"hidden_size": 2560, "num_attention_heads": 20,
  "ple_layer_ids": [2], "ple_embed_dim": 2560, "ngram_size": 3, "heads_per_ngram": 8})";
constexpr const char* kDeepSeek = R"({"hidden_size": 4096, "num_attention_heads": 32,
  "engram_layer_ids": [1, 14], "engram_max_ngram_size": 4, "engram_n_heads": 8,
  "engram_head_dim": 256})";

ModelPlan plan_with(const char* config, const char* changes, const ModelOptions& options = {}) {
  Json model = Json::parse(config);
  model.update(Json::parse(changes));
  return plan_model(ModelConfig(model), options);
}

// Null if there is none.
Json planned(const ModelPlan& plan, const char* op) {
  for (const Json& descriptor : plan.descriptors) {
    if (descriptor.at("op") == op) return descriptor;
  }
  return nullptr;
}

}  // namespace

TEST_CASE("every placement has a config for each bucket", "[placement]") {
  for (const char* descriptor : kPlacements) check_served_everywhere(*make(descriptor));
  CHECK_REFUSED(make(kPlacements[0], R"({"experts": 2048})"), unsupported("experts", "1024"));
  CHECK_REFUSED(make(kPlacements[0], R"({"ranks": 48})"), unsupported("ranks", "divisor"));
  CHECK_REFUSED(make(kPlacements[0], R"({"ranks": 448})"), unsupported("ranks", "256"));
  CHECK_REFUSED(make(kPlacements[5], R"({"top_k": 6})"), invalid("top_k"));
}

TEST_CASE_METHOD(Tensors, "a placement's slots set the size of its groups", "[placement]") {
  const auto operation = test::make(kPlacements[0]);
  kiln_placement_args args{.expert_ids = make(kInt64, {5, 16}),
                           .counts = make(kInt32, {64, 896}),
                           .dest_ranks = make(kInt32, {5, 16}, {32, 2}),
                           .dest_rows = make(kInt32, {5, 16}),
                           .row_starts = make(kInt32, {897})};
  const auto validate = [&] { return operation->validate(&args, kDevice); };
  check_accepted(*operation, &args);
  args.copied_experts = make(kInt32, {64, 15});
  CHECK_REFUSED(validate(), invalid("copied_experts", "14"));
  args.copied_experts = make(kInt32, {64, 4});
  CHECK_REFUSED(validate(), invalid("row_starts", "901"));
  args.row_starts = make(kInt32, {901});
  args.row_counts = make(kInt32, {900});
  check_accepted(*operation, &args);

  for (const int multiple : {-1, 96, 2048}) {
    args.row_multiple = multiple;
    CHECK_REFUSED(validate(), invalid("row_multiple", "power of two"));
  }
  args.row_multiple = 128;
  args.rank = 64;
  CHECK_REFUSED(validate(), invalid("rank is 64", "63"));
  args.rank = 63;

  // A batch of no tokens would not be run.
  args.expert_ids = args.dest_ranks = args.dest_rows = make(kInt32, {0, 16});
  CHECK(validate().max_tokens == 1);
  args.expert_ids = make(kInt32, {262145, 16});
  CHECK_REFUSED(validate(), invalid("expert_ids", "262144"));
}

TEST_CASE("the placement reference follows a worked example", "[placement][reference]") {
  // The loads are 9, 8 and 1, and a share is 6. Rank 0 gives rank 2 five, and then lacks two, which
  // rank 1 gives it. Rank 0 takes first from expert 1, which has more, and rank 1 from expert 2,
  // the first of equals.
  const PlacementOutputs plan = reference::plan_placement(
      {.counts = {{2, 1, 3, 0, 0, 0}, {1, 2, 1, 2, 0, 0}, {1, 2, 0, 2, 1, 0}},
       .expert_ids = {3, 0, 1, 2, 1, 3},
       .rank = 1,
       .slots = 1,
       .row_multiple = 4});
  CHECK(plan.copied_experts == std::vector{2, -1, 1});
  CHECK(plan.row_counts == std::vector{0, 0, 2, 4, 0, 0, 0});
  CHECK(plan.row_starts == std::vector{0, 0, 0, 4, 8, 8, 8, 8});
  CHECK(plan.dest_ranks == std::vector{1, 0, 2, 1, 2, 1});
  CHECK(plan.dest_rows == std::vector{4, 2, 5, 1, 6, 5});
}

TEST_CASE("the placement reference gives each rank its share, and each pair a row of its own",
          "[placement][reference]") {
  constexpr int kRanks = 6;
  constexpr int kExperts = 18;
  std::mt19937 random(1);
  for (int trial = 0; trial < 50; ++trial) {
    PlacementInputs inputs{.counts = {kRanks, std::vector<int>(kExperts)}, .slots = trial % 4};
    std::vector<Ids> ids(kRanks);
    const int pairs = 7 * trial;
    for (int pair = 0; pair < pairs; ++pair) {
      const auto rank = random() % kRanks;
      ++inputs.counts[rank][ids[rank].emplace_back(random() % (1 + random() % kExperts))];
    }
    std::set<std::pair<int, int>> rows;
    std::vector<int> shares;
    for (inputs.rank = 0; inputs.rank < kRanks; ++inputs.rank) {
      inputs.expert_ids = ids[inputs.rank];
      const PlacementOutputs plan = reference::plan_placement(inputs);
      shares.push_back(plan.row_starts.back());
      CHECK(shares.back() == pairs / kRanks + (inputs.rank < pairs % kRanks ? 1 : 0));
      for (std::size_t i = 0; i < plan.dest_rows.size(); ++i) {
        rows.emplace(plan.dest_ranks[i], plan.dest_rows[i]);
      }
    }
    CHECK(std::ssize(rows) == pairs);
    CHECK(std::ranges::all_of(rows, [&](auto row) { return row.second < shares.at(row.first); }));
  }
}

TEST_CASE("expert parallelism plans a placement, even of unserved experts", "[placement][deploy]") {
  const auto placement = [](int ranks) {
    return planned(plan_with(kKimi, "{}", {.expert_parallel = ranks}), "placement");
  };
  CHECK(placement(64) == make(kPlacements[0])->descriptor());
  CHECK(placement(1).is_null());
  CHECK(placement(48).is_null());
}

TEST_CASE("every row gather has a config for each bucket", "[row_gather]") {
  for (const char* descriptor : kRowGathers) check_served_everywhere(*make(descriptor));
  CHECK_REFUSED(make(kRowGathers[0], R"({"head_dim": 20})"), unsupported("head_dim", "8"));
  CHECK_REFUSED(make(kRowGathers[1], R"({"head_dim": 40})"), unsupported("head_dim", "16"));
  CHECK_REFUSED(make(kRowGathers[0], R"({"table_dtype": "int8"})"), unsupported("table_dtype"));
  CHECK_REFUSED(make(kRowGathers[0], R"({"ngram": 9})"), unsupported("ngram", "8"));
  CHECK_REFUSED(make(kRowGathers[0], R"({"ngram": 1})"), invalid("ngram", "2 or more"));
  CHECK_REFUSED(make(kRowGathers[0], R"({"ngram": 4})"), invalid("heads", "3"));
}

TEST_CASE_METHOD(Tensors, "a row gather takes indices, or else what it hashes", "[row_gather]") {
  const auto hashing = test::make(kRowGathers[0]);
  const auto plain = test::make(kRowGathers[0], R"({"ngram": 0})");
  DLTensor* table = bf16({320001536, 160});
  table->device = {kDLCUDAHost, 0};
  kiln_row_gather_args args{
      .out = bf16({5, 16, 160}), .table = table, .indices = make(kInt64, {5, 16})};
  check_accepted(*plain, &args);
  CHECK_REFUSED(hashing->validate(&args, kDevice), invalid("indices", "token_ids"));

  args.token_ids = make(kInt32, {5});
  CHECK_REFUSED(plain->validate(&args, kDevice), invalid("token_ids", "no ngram"));
  args.indices = nullptr;
  CHECK_REFUSED(hashing->validate(&args, kDevice), invalid("multipliers", "ngram = 3"));
  args.multipliers = make(kInt64, {3});
  args.head_sizes = args.head_offsets = make(kInt64, {16});
  args.history = make(kInt32, {2, 2});
  CHECK_REFUSED(hashing->validate(&args, kDevice), invalid("history", "q_starts is NULL"));
  args.q_starts = make(kInt32, {3});
  check_accepted(*hashing, &args);

  args.first_row = -1;
  CHECK_REFUSED(hashing->validate(&args, kDevice), invalid("first_row"));
  table->device = {kDLCUDA, 0};
  CHECK_REFUSED(hashing->validate(&args, kDevice), invalid("table", "device 0"));
}

TEST_CASE_METHOD(Tensors, "an FP8 table has one scale, or one for each block", "[row_gather]") {
  const auto operation = test::make(kRowGathers[1], R"({"ngram": 0})");
  kiln_row_gather_args args{.out = bf16({5, 24, 256}),
                            .table = make(kFloat8E4m3, {1000, 256}),
                            .indices = make(kInt32, {5, 24})};
  const auto with = [&](const DLTensor* scales) {
    args.table_scale = scales;
    return &args;
  };
  check_accepted(*operation, with(make(kFloat32, {})));
  check_accepted(*operation, with(make({kDLFloat8_e8m0fnu, 8, 1}, {1000, 8})));
  check_accepted(*operation, with(bf16({1000, 1})));
  const auto validate = [&](const DLTensor* scales) {
    return operation->validate(with(scales), kDevice);
  };
  CHECK_REFUSED(validate(make(kFloat32, {1000})), invalid("table_scale", "[rows, blocks]"));
  CHECK_REFUSED(validate(bf16({999, 8})), invalid("table_scale", "rows = 1000"));
  CHECK_REFUSED(validate(bf16({1000, 0})), invalid("table_scale", "divisor"));
  CHECK_REFUSED(validate(bf16({1000, 32})), invalid("table_scale", "divisor"));
  CHECK_REFUSED(validate(make({kDLUInt, 8, 1}, {1000, 8})), invalid("float8_e8m0fnu"));
}

TEST_CASE("the n-gram reference stops looking back where it should", "[row_gather][reference]") {
  // Each id has a hexadecimal digit of the hash to itself.
  reference::NgramHash hash{.multipliers = {1, 0x10, 0x100},
                            .head_sizes = {0x1000, 7, 0x1000, 0},
                            .head_offsets = {0, 0x1000, 0x2000, 0},
                            .pad_token = 9};
  CHECK(hash.indices(Ids{4, 3, 2, 1}) == Ids{0x21, 0x1000 + 0x21 % 7, 0x2321, -1});
  const auto trigram = [&](const Ids& ids) { return hash.indices(ids)[2] - 0x2000; };
  CHECK(trigram({1}) == 0x991);
  CHECK(trigram({3, -1, 1}) == 0x991);
  CHECK(trigram({3, 2, -1}) == 0x999);
  CHECK(trigram({3, 9, 1}) == 0x391);
  hash.stop_at_pad = true;
  CHECK(trigram({3, 9, 1}) == 0x991);
  CHECK(trigram({3, 2, 9}) == 0x329);
}

TEST_CASE("a table of n-grams gets its gather", "[row_gather][deploy]") {
  const auto gather = [](const char* config, const char* changes = "{}") {
    return planned(plan_with(config, changes, {.tensor_parallel = 4}), "row_gather");
  };
  CHECK(gather(kQwen) == make(kRowGathers[0])->descriptor());
  CHECK(gather(kDeepSeek) == make(kRowGathers[1])->descriptor());
  CHECK(gather(kQwen, R"({"ple_embedding_dtype": "float8_e4m3fn"})")["table_dtype"] == "fp8_e4m3");
  CHECK(gather(kQwen, R"({"ple_layer_ids": []})").is_null());

  const auto unserved = [](const char* config, const char* changes) {
    return plan_with(config, changes).unserved.at(0);
  };
  CHECK_THAT(unserved(kQwen, R"({"ple_embedding_dtype": "nvfp4"})"), ContainsSubstring("nvfp4"));
  CHECK_THAT(unserved(kQwen, R"({"ngram_size": 1})"), ContainsSubstring("ple_embed_dim"));
  CHECK_THAT(unserved(kQwen, R"({"ple_embed_dim": 64})"), ContainsSubstring("head_dim"));
  CHECK_THAT(unserved(kDeepSeek, R"({"engram_n_heads": null})"),
             ContainsSubstring("engram_n_heads"));
}

}  // namespace kiln::test
