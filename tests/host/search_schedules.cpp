// The built-in proposer. tests/data/sweeps.jsonl holds H100 times, as tools/bench/search.py wrote
// them.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <cmath>
#include <fstream>
#include <map>
#include <set>

#include "driver/context.h"
#include "search/explore.h"
#include "search/gate.h"
#include "search/gpu_judge.h"
#include "search/schedule_proposer.h"
#include "tests/host/cache_cli.h"
#include "tests/support/family_examples.h"

namespace kiln::test {
namespace {

using search::Attempt;
using search::Tree;

search::Tree planted(const Config& guess, double us) {
  return {.plans = {{.state = search::PlanState::kClosed}},
          .attempts = {{.config = guess, .outcome = kiln::Outcome::kPassed, .us = us}}};
}

class Sweep final : public search::Judge {
 public:
  explicit Sweep(const Json& sweep) {
    for (const Json& point : sweep["points"]) {
      Config config;
      for (std::size_t i = 0; i + 1 < point.size(); ++i) config[sweep["fields"][i]] = point[i];
      if (seeds_.size() < sweep["candidates"]) seeds_.push_back(config);
      times_[config] = point.back().is_null() ? HUGE_VAL : point.back().get<double>();
      for (const auto& [field, value] : config.items()) values_[field].insert(value.get<int>());
    }
  }

  Attempt measure(const Config& config, std::span<const Config> /*likely_next*/) override {
    const double us = times_.at(config);
    if (std::isinf(us)) return {.config = config};
    return {.config = config, .outcome = kiln::Outcome::kPassed, .us = us};
  }
  TrialResult time(const Config& /*config*/) override { return {}; }
  TrialResult audit(const Config& /*config*/) override { return {}; }

  // Fastest first.
  [[nodiscard]] std::vector<double> times() const {
    std::vector<double> all;
    all.reserve(times_.size());
    for (const auto& [config, us] : times_) all.push_back(us);
    std::ranges::sort(all);
    return all;
  }

  [[nodiscard]] const std::vector<Config>& candidates() const { return seeds_; }

  // Of those that changes to the best guess reach.
  Config slowest() {
    const auto has_time = [&](const Config& config) { return !std::isinf(times_.at(config)); };
    return std::ranges::max(space({seeds_[0]}).around({}, times_.size(), has_time), {},
                            [&](const Config& config) { return times_.at(config); });
  }

  // The best time that a search finds.
  double search(const std::vector<Config>& seeds, std::size_t evaluations) {
    search::ScheduleProposer proposer(space(seeds));
    Tree tree = planted(seeds[0], times_.at(seeds[0]));
    search::explore(tree, proposer, *this, {.evaluations = evaluations - 1}, [] {});
    CHECK(search::parse_tree({}, search::tree_json(tree).dump()).attempts.size() == evaluations);
    return tree.attempts[tree.ranking()[0]].us;
  }

 private:
  search::ScheduleSpace space(const std::vector<Config>& seeds) {
    return {seeds, [this](Config config, const std::string& field) {
              std::vector<int> legal;
              for (const int value : values_[field]) {
                config[field] = value;
                if (times_.contains(config)) legal.push_back(value);
              }
              return legal;
            }};
  }

  std::vector<Config> seeds_;
  std::map<Config, double> times_;
  std::map<std::string, std::set<int>> values_;
};

TEST_CASE("a fifth of a sweep's evaluations come within 2% of its best", "[search]") {
  std::ifstream file(bin_folder() / "../tests/data/sweeps.jsonl");
  int sweeps = 0;
  for (std::string line; std::getline(file, line); ++sweeps) {
    const Json recorded = Json::parse(line);
    Sweep sweep(recorded);
    const std::vector<double> times = sweep.times();
    INFO(recorded["name"]);
    CHECK(sweep.search(sweep.candidates(), times.size() / 5) / times[0] <= 1.02);
    CHECK(sweep.search({sweep.slowest()}, times.size() / 5) / times[0] <= 1.02);
  }
  CHECK(sweeps >= 5);
}

TEST_CASE("every family's space holds only legal configs, its candidates first", "[search]") {
  const Target target = arch_target("sm_90a");
  const auto operation = make_operation(Json::parse(GENERATE(from_range(kFamilyExamples))));
  INFO(operation->descriptor());
  const std::vector<Config> candidates = operation->candidates(0, target);
  const std::vector<Config> space =
      search::schedule_space(*operation, 0, target, {}, {})
          .around({}, candidates.size() + 20, [](auto&) { return true; });
  CHECK(space[0] == candidates[0]);
  CHECK(std::set(space.begin(), space.end()).size() == space.size());
  for (const Config& config : space) CHECK_NOTHROW(operation->kernels(config, target));
}

TEST_CASE("the fields of a kernel that is not launched stay as they are", "[search]") {
  const auto operation = make_operation(Json::parse(kFamilyExamples[0]));
  const Target target = arch_target("sm_90a");
  const Config guess = operation->candidates(0, target).at(0);
  std::vector<std::string> idle;
  for (const KernelSpec& spec : operation->kernels(guess, target)) {
    if (spec.entry.find("decode") == std::string::npos) idle.push_back(spec.entry);
  }
  CHECK(search::legal_values(*operation, target, {})(guess, "prefill_keys").size() > 1);
  CHECK(search::legal_values(*operation, target, idle)(guess, "prefill_keys").empty());
  CHECK(search::legal_values(*operation, target, idle)(guess, "decode_stages").size() > 1);
}

TEST_CASE("an audit's other lengths are a valid workload of every family", "[search]") {
  const auto operation = make_operation(Json::parse(GENERATE(from_range(kFamilyExamples))));
  std::mt19937_64 random(1);
  for (const Bucket& bucket : operation->buckets()) {
    const Json other = search::other_lengths(bucket.workload, random);
    Json row = operation->descriptor();
    row.update(other);
    INFO(row);
    CHECK(other != bucket.workload);
    CHECK(workload_limits(row).max_tokens > 0);
  }
}

// Gives the listed times in turn.
struct Stopwatch final : search::Judge {
  std::vector<double> times;
  std::size_t taken = 0;

  Attempt measure(const Config& /*config*/, std::span<const Config> /*likely_next*/) override {
    return {};
  }
  TrialResult time(const Config& /*config*/) override {
    return {.outcome = kiln::Outcome::kPassed, .us = times.at(taken++)};
  }
  TrialResult audit(const Config& /*config*/) override {
    return {.outcome = kiln::Outcome::kPassed};
  }
};

TEST_CASE("a lead counts only if it is clear of the noise", "[search]") {
  const auto wins = [](std::vector<double> rival_then_challenger) {
    Tree tree = planted({{"stages", 2}}, 100);
    tree.attempts.push_back(
        {.config = {{"stages", 3}}, .outcome = kiln::Outcome::kPassed, .us = 50});
    Stopwatch judge;
    judge.times = std::move(rival_then_challenger);
    return search::find_winner(tree, search::Source::kRendered, 0, judge).has_value();
  };
  CHECK(wins({100, 97, 101, 96, 100, 97}));
  CHECK_FALSE(wins({100, 99, 100, 99, 100, 99}));
  CHECK_FALSE(wins({100, 90, 95, 96, 100, 90}));
}

}  // namespace
}  // namespace kiln::test
