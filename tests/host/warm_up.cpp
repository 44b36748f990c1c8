// What a pre-warm lists, shares out and adopts. Placeholders stand for compiled binaries.

#include "deploy/warm_up.h"

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <set>

#include "deploy/embedded_records.h"
#include "deploy/shipped_records.h"
#include "deploy/tuning_schedule.h"
#include "driver/context.h"
#include "runtime/serving_plan.h"
#include "tests/support/refusal.h"
#include "tests/support/scratch_folder.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;
using Keys = std::multiset<std::string>;

const fs::path kExamples = fs::canonical("/proc/self/exe").parent_path() / "../examples";
constexpr const char* kBuild = "1.0";  // no real NVRTC's

Target gpu_of(const char* arch, const char* name, int sm_count) {
  Target target = arch_target(arch);
  target.gpu = name;
  target.sm_count = sm_count;
  return target;
}

Keys keys_of(const std::vector<NeededKernel>& kernels) {
  Keys keys;
  for (const NeededKernel& kernel : kernels) keys.insert(kernel.key);
  return keys;
}

struct Warming {
  test::ScratchFolder folder;
  cache::Store store{folder.path() / "cache.db", [](const std::string& fault) { FAIL(fault); }};
  Target h100 = gpu_of("sm_90a", "H100", 132);
  Deployment deployment = load_deployment(kExamples / "models/qwen3-30b-a3b.json", {});
  std::vector<Placement> placements = place_on("sm_90a");

  std::vector<Placement> place_on(const char* arch) {
    return place_operations(deployment, std::vector{arch_target(arch)});
  }

  void put(const std::vector<NeededKernel>& kernels) {
    for (const NeededKernel& kernel : kernels) {
      store.put_binary({.info = {.key = kernel.key, .compiler_version = kBuild}, .code = "code"},
                       {});
    }
  }

  // Of attention's first bucket, for its last candidate.
  cache::TuningRecord upset() const {
    const Operation& attention = *placements.front().operation;
    return {.key = tuning_key(attention, attention.buckets().front(), h100),
            .config = attention.candidates(0, h100).back().dump(),
            .candidates = "[]",
            .compiler_version = kBuild};
  }

  // As a cache-only runtime creates it. Returns each bucket's config.
  std::vector<Config> create(const Operation& operation, const Target& gpu,
                             std::span<const Config> planned) {
    const KernelProvider provider(store, OnMiss::kFail);
    KernelLookup lookup(provider.store(), gpu.arch);
    std::vector<Config> configs = providable_configs(provider, lookup, operation, planned, gpu);
    static_cast<void>(
        provider.provide(specs_of(operation, configs, gpu), gpu, operation.descriptor()));
    return configs;
  }

  std::vector<Config> create(const Operation& operation, const Target& gpu) {
    return create(operation, gpu, plan_serving(store, operation, gpu).configs);
  }
};

TEST_CASE_METHOD(Warming, "the needed kernels serve each GPU of an architecture", "[deploy]") {
  const auto [arch, sm_counts] = GENERATE(table<const char*, std::vector<int>>(
      {{"sm_80", {14, 56}}, {"sm_89", {58}}, {"sm_90a", {16, 78, 114}}, {"sm_120", {188}}}));
  deployment.operations.push_back(make_operation({{"op", "mla"}, {"q_heads", 16}}));
  deployment.operations.push_back(
      make_operation({{"op", "delta_rule"}, {"heads", 32}, {"head_dim", 128}}));
  deployment.operations.push_back(
      make_operation({{"op", "hyper_connection"}, {"hidden", 2560}, {"rank", 320}}));
  placements = place_on(arch);
  REQUIRE(placements.size() == 7);
  put(needed_kernels(placements, store));
  for (const int sm_count : sm_counts) {
    for (const Placement& placement : placements) {
      CHECK(create(*placement.operation, gpu_of(arch, "another", sm_count)) ==
            placement.best_guesses);
    }
  }
}

TEST_CASE_METHOD(Warming, "a cache-only miss names the descriptor and a command", "[deploy]") {
  const Operation& attention = *placements.front().operation;
  CHECK_REFUSED(create(attention, h100),
                test::Refusal(KILN_CACHE_MISS, {"kiln compile '" + attention.descriptor().dump() +
                                                "' --arch sm_90a"}));
}

TEST_CASE_METHOD(Warming, "a winner is warmed beside the guess, which serves while it is absent",
                 "[deploy]") {
  const Placement& attention = placements.front();
  put(needed_kernels(placements, store));
  store.put_tuning(upset());
  std::vector<Config> tuned = attention.best_guesses;
  tuned[0] = Json::parse(upset().config);
  CHECK(create(*attention.operation, h100, tuned) == attention.best_guesses);

  const auto missing = missing_kernels(needed_kernels(placements, store), store);
  REQUIRE_FALSE(missing.empty());
  put(missing);
  CHECK(create(*attention.operation, h100) == tuned);
  CHECK(create(*attention.operation, gpu_of("sm_90a", "H20", 78)) == attention.best_guesses);
}

TEST_CASE_METHOD(Warming, "shards are disjoint, covering and even, whatever is cached",
                 "[deploy]") {
  const std::size_t count = GENERATE(2, 5);
  const std::vector<NeededKernel> guesses = needed_kernels(placements, store);
  std::vector<Keys> cold;
  for (std::size_t index = 0; index < count; ++index) {
    cold.push_back(keys_of(needed_kernels(placements, store, {index, count})));
    CHECK(cold.back().size() == (guesses.size() + count - 1 - index) / count);
  }

  put({guesses.begin(), guesses.begin() + 3});
  store.put_tuning(upset());
  Keys joined;
  for (std::size_t index = 0; index < count; ++index) {
    Keys part = keys_of(needed_kernels(placements, store, {index, count}));
    CHECK(std::ranges::includes(part, cold[index]));
    joined.merge(part);
  }
  CHECK(joined.size() > guesses.size());
  CHECK(joined == keys_of(needed_kernels(placements, store)));
}

TEST_CASE("a shard is I/N, from 1", "[deploy]") {
  CHECK(Shard::parse("1/4").index == 0);
  CHECK(Shard::parse("4/4").count == 4);
  const char* bad =
      GENERATE("0/4", "5/4", "1/0", "1", "/", "-1/4", "1/4x", "1/99999999999999999999");
  CHECK_REFUSED(Shard::parse(bad), test::invalid("--shard", "1/4"));
}

TEST_CASE_METHOD(Warming, "tuning shards divide the operations, and skip the tuned", "[deploy]") {
  const auto operations = [&](Shard shard) {
    std::multiset<const Operation*> all;
    for (const TuningJob& job : schedule_tuning(placements, h100, store, shard)) {
      all.insert(job.operation);
    }
    return all;
  };
  auto joined = operations({0, 2});
  const auto second = operations({1, 2});
  joined.insert(second.begin(), second.end());
  CHECK(joined == operations({}));
  CHECK(joined.size() == placements.size());

  const std::vector<TuningJob> jobs = schedule_tuning(placements, h100, store, {});
  CHECK(jobs.front().share_of_time_left < 0.25);
  CHECK(jobs.back().share_of_time_left == 1);
  CHECK(schedule_tuning(placements, gpu_of("sm_80", "A100", 108), store, {}).empty());

  put(needed_kernels(placements, store));
  const Placement& append = placements.back();
  const std::vector<Bucket> buckets = append.operation->buckets();
  for (std::size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    store.put_tuning({.key = tuning_key(*append.operation, buckets[bucket], h100),
                      .config = append.best_guesses[bucket].dump(),
                      .compiler_version = kBuild});
  }
  auto expected = second;
  expected.erase(append.operation.get());
  CHECK(operations({1, 2}) == expected);
  CHECK(operations({}).size() == placements.size() - 1);
}

TEST_CASE_METHOD(Warming, "a record is adopted only where it would be trusted", "[deploy]") {
  std::vector<cache::TuningRecord> offered = {upset()};
  put(needed_kernels(placements, store, {}, offered));
  REQUIRE(adoptable_records(offered, placements, store).size() == 1);

  SECTION("another NVRTC") { offered[0].compiler_version = "2.0"; }
  SECTION("other templates") { offered[0].key.template_version = "0"; }
  SECTION("another operation") { offered[0].key.descriptor = "{}"; }
  SECTION("an illegal config") { offered[0].config = R"({"novel":1})"; }
  SECTION("another architecture") { placements = place_on("sm_80"); }
  SECTION("the user's own record") { store.put_tuning({.key = offered[0].key, .config = "{}"}); }
  CHECK(adoptable_records(offered, placements, store).empty());
}

TEST_CASE_METHOD(Warming, "the shipped form keeps a record and its timed candidates", "[deploy]") {
  cache::TuningRecord record = upset();
  const Json winner = Json::parse(record.config);
  Json candidates = Json::parse(R"([
    {"config": {"other": 1}, "outcome": "passed", "us": 12.5, "worst_row_error": 0.25, "detail": ""},
    {"config": {}, "outcome": "wrong", "us": 0.0, "worst_row_error": null, "detail": "row 3"}])");
  candidates[1]["config"] = winner;
  const Json timed = candidates;
  candidates.push_back({{"config", winner}, {"outcome", "not run"}});
  record.candidates = candidates.dump();
  record.time_us = 12.3456789;
  store.put_tuning(record);

  const auto read = parse_records(format_records(shippable_records(placements, store)));
  REQUIRE(read.size() == 1);
  CHECK(read[0].key == record.key);
  CHECK(read[0].config == record.config);
  CHECK(read[0].time_us == 12.35);
  CHECK(read[0].compiler_version == kBuild);
  CHECK(Json::parse(read[0].candidates) == timed);
}

TEST_CASE("each shipped record is current, legal and of an example model", "[deploy]") {
  const std::vector<cache::TuningRecord> records = parse_records(embedded_records());
  REQUIRE_FALSE(records.empty());
  CHECK(format_records(records) == embedded_records());
  const Deployment examples = load_deployment(kExamples / "models/shipped.toml", {});
  for (const cache::TuningRecord& record : records) {
    INFO("docs/deployment.md has the commands that regenerate them");
    INFO(record.key.descriptor << " " << record.key.bucket);
    const auto found =
        std::ranges::find(examples.operations, record.key.descriptor,
                          [](const auto& each) { return each->descriptor().dump(); });
    REQUIRE(found != examples.operations.end());
    const Operation& operation = **found;
    CHECK(record.key.template_version == std::to_string(operation.template_version()));
    CHECK(std::ranges::count(operation.buckets(), record.key.bucket, &Bucket::name) == 1);
    CHECK(legal_config(record, operation, arch_target(kShippedArch)).has_value());
    CHECK(record.time_us > 0);
  }
}

TEST_CASE("the example deployment is served whole", "[deploy]") {
  Deployment deployment = load_deployment(kExamples / "deployment.toml", {});
  std::vector<Target> targets;
  std::ranges::transform(deployment.archs, std::back_inserter(targets), arch_target);
  CHECK(place_operations(deployment, targets).size() == 2 * deployment.operations.size());
  CHECK(deployment.unserved.empty());
}

}  // namespace
}  // namespace kiln
