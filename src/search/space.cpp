#include "search/space.h"

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <optional>
#include <set>
#include <unordered_set>
#include <utility>

#include "support/error.h"

namespace kiln::search {
namespace {

using Specs = std::vector<KernelSpec>;

// Counts, then tile sizes, then the sizes of bands and prefetches.
constexpr std::array kLadder = {0,   1,   2,   3,   4,   5,   6,    7,    8,    10,   12,    16,
                                24,  32,  48,  64,  80,  96,  112,  128,  144,  160,  176,   192,
                                208, 224, 256, 384, 512, 768, 1024, 2048, 4096, 8192, 16384, 65536};

// A field that takes more than these is a quantity, for which doubling is fine enough.
constexpr std::size_t kMostValues = 14;

class LegalValues {
 public:
  LegalValues(const Operation& operation, Target target, std::vector<std::string> idle_kernels)
      : operation_(operation), target_(std::move(target)), idle_kernels_(std::move(idle_kernels)) {
    std::set<Config> known;
    for (std::size_t bucket = 0; bucket < operation.buckets().size(); ++bucket) {
      for (const Config& config : operation.candidates(bucket, target_)) known.insert(config);
    }
    for (const Config& config : known) {
      for (const auto& [field, value] : config.items())
        ranked_values_[field].insert(value.get<int>());
    }
    for (const Config& config : known) {
      for (const auto& [field, value] : config.items()) {
        if (!compiled_fields_.contains(field) && varies(line(config, field))) {
          compiled_fields_.insert(field);
        }
      }
    }
  }

  std::vector<int> operator()(const Config& config, const std::string& field) const {
    Line points = line(config, field);
    for (auto& [value, specs] : points) {
      std::erase_if(specs, [&](const KernelSpec& spec) {
        return std::ranges::find(idle_kernels_, spec.entry) != idle_kernels_.end();
      });
    }
    // A field that no schedule renders acts on the launch.
    if (compiled_fields_.contains(field) && !varies(points)) return {};
    std::vector<int> values;
    for (const auto& [value, specs] : points) {
      if (points.size() <= kMostValues || value == 0 ||
          std::has_single_bit(static_cast<unsigned>(value)) || is_ranked(field, value)) {
        values.push_back(value);
      }
    }
    return values;
  }

 private:
  using Line = std::map<int, Specs>;

  static bool varies(const Line& points) {
    return std::ranges::any_of(
        points, [&](const auto& point) { return point.second != points.begin()->second; });
  }

  [[nodiscard]] bool is_ranked(const std::string& field, int value) const {
    const auto ranked = ranked_values_.find(field);
    return ranked != ranked_values_.end() && ranked->second.contains(value);
  }

  [[nodiscard]] Line line(Config config, const std::string& field) const {
    std::set<int> values(kLadder.begin(), kLadder.end());
    if (const auto ranked = ranked_values_.find(field); ranked != ranked_values_.end()) {
      values.insert(ranked->second.begin(), ranked->second.end());
    }
    Line points;
    for (const int value : values) {
      config[field] = value;
      try {
        points.emplace(value, operation_.kernels(config, target_));
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the value is not legal
      }
    }
    return points;
  }

  const Operation& operation_;
  Target target_;
  std::vector<std::string> idle_kernels_;
  std::map<std::string, std::set<int>> ranked_values_;  // of any bucket's candidates
  std::set<std::string> compiled_fields_;               // those that change some candidate's source
};

}  // namespace

FieldValues legal_values(const Operation& operation, const Target& target,
                         std::vector<std::string> idle_kernels) {
  return LegalValues(operation, target, std::move(idle_kernels));
}

const std::vector<int>& ScheduleSpace::values(const Config& config, const std::string& field) {
  Config line = config;
  line[field] = nullptr;
  const auto [known, is_new] = lines_.try_emplace(line.dump());
  if (is_new) known->second = values_(config, field);
  return known->second;
}

std::vector<Config> ScheduleSpace::around(std::span<const Config> centres, std::size_t most,
                                          const std::function<bool(const Config&)>& wanted) {
  std::vector<Config> found;
  std::unordered_set<std::string> seen;
  std::deque<Config> frontier;
  const auto reach = [&](const Config& config) {
    if (found.size() == most || !seen.insert(config.dump()).second) return;
    frontier.push_back(config);
    if (wanted(config)) found.push_back(config);
  };
  std::ranges::for_each(centres, reach);
  std::ranges::for_each(seeds_, reach);
  for (; !frontier.empty() && found.size() < most; frontier.pop_front()) {
    const Config& from = frontier.front();
    for (const auto& [field, own_value] : from.items()) {
      Config neighbour = from;
      for (const int value : values(from, field)) {
        neighbour[field] = value;
        reach(neighbour);
      }
    }
  }
  return found;
}

void check_varied(const Config& guess, const std::vector<std::string>& varied) {
  for (const std::string& field : varied) {
    if (guess.contains(field)) continue;
    fail(KILN_INVALID_ARGUMENT, "--vary names \"{}\", which is no field of the best guess {}",
         field, guess.dump());
  }
}

ScheduleSpace schedule_space(const Operation& operation, std::size_t bucket, const Target& target,
                             const std::vector<std::string>& idle_kernels,
                             const std::vector<std::string>& varied) {
  std::vector<Config> seeds = operation.candidates(bucket, target);
  const FieldValues legal = legal_values(operation, target, idle_kernels);
  if (varied.empty()) return {seeds, legal};

  const auto fixed_part = [&](Config config) {
    for (const std::string& field : varied) config.erase(field);
    return config;
  };
  const Config guess = seeds.at(0);
  check_varied(guess, varied);
  std::erase_if(seeds, [&](const Config& seed) { return fixed_part(seed) != fixed_part(guess); });
  return {seeds, [=](const Config& config, const std::string& field) {
            const bool may_vary = std::ranges::find(varied, field) != varied.end();
            return may_vary ? legal(config, field) : std::vector<int>();
          }};
}

}  // namespace kiln::search
