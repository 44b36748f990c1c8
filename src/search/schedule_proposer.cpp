#include "search/schedule_proposer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <set>
#include <unordered_set>

#include "ops/edits.h"
#include "search/time_model.h"

namespace kiln::search {
namespace {

constexpr std::size_t kStarts = 3;
constexpr std::size_t kMostProspects = 1500;
constexpr std::size_t kMostObservations = 200;  // a fit takes their number cubed
constexpr std::size_t kPlansInserted = 3;
constexpr std::size_t kLikelyNext = 32;

// Most configs far from every fast one are slow, which a model of few times cannot know.
constexpr double kDiscountPerField = 0.6;

// Shares of the best prospect's gain.
constexpr double kWorthRefining = 0.7;
constexpr double kWorthKeeping = 0.2;

std::vector<std::string> changed_fields(const Config& config, const Config& from) {
  std::vector<std::string> fields;
  for (const auto& [field, value] : config.items()) {
    if (!from.contains(field) || from[field] != value) fields.push_back(field);
  }
  return fields;
}

bool covers(const Tree& tree, const Plan& plan, const Config& config) {
  return std::ranges::includes(plan.fields,
                               changed_fields(config, tree.attempts[plan.start].config));
}

bool is_tiles(const Attempt& attempt) {
  return attempt.config.is_object() && !is_edited(attempt.config);
}

std::vector<std::size_t> fastest_tiles(const Tree& tree, std::size_t count) {
  std::vector<std::size_t> order = tree.ranking();
  std::erase_if(order, [&](std::size_t i) { return !is_tiles(tree.attempts[i]); });
  order.resize(std::min(order.size(), count));
  return order;
}

// The fastest attempts, and then the latest.
std::vector<Observation> observations_of(const Tree& tree) {
  const std::vector<std::size_t> fastest = fastest_tiles(tree, kMostObservations / 2);
  std::set<std::size_t> chosen(fastest.begin(), fastest.end());
  for (std::size_t i = tree.attempts.size(); i-- > 0 && chosen.size() < kMostObservations;) {
    if (is_tiles(tree.attempts[i])) chosen.insert(i);
  }
  std::vector<Observation> observations;
  for (const std::size_t i : chosen) {
    const Attempt& attempt = tree.attempts[i];
    observations.push_back(
        {attempt.config, attempt.passed() ? std::optional(attempt.us) : std::nullopt});
  }
  return observations;
}

}  // namespace

std::vector<Config> ScheduleProposer::untried_seeds(const Tree& tree) const {
  std::vector<Config> seeds = space_.seeds();
  std::erase_if(seeds, [&](const Config& seed) { return tree.find(seed).has_value(); });
  return seeds;
}

const std::vector<ScheduleProposer::Prospect>& ScheduleProposer::prospects(const Tree& tree) {
  if (attempts_seen_ == tree.attempts.size()) return prospects_;
  attempts_seen_ = tree.attempts.size();
  prospects_.clear();
  const std::vector<std::size_t> starts = fastest_tiles(tree, kStarts);
  if (starts.empty()) return prospects_;

  std::unordered_set<std::string> tried;
  for (const Attempt& attempt : tree.attempts) tried.insert(attempt.config.dump());
  const auto is_untried = [&](const Config& config) { return !tried.contains(config.dump()); };
  std::vector<Config> centres;
  centres.reserve(starts.size());
  for (const std::size_t start : starts) centres.push_back(tree.attempts[start].config);

  const TimeModel model(observations_of(tree));
  for (Config& config : space_.around(centres, kMostProspects, is_untried)) {
    const std::size_t start = std::ranges::min(starts, {}, [&](std::size_t i) {
      return changed_fields(config, tree.attempts[i].config).size();
    });
    std::vector<std::string> fields = changed_fields(config, tree.attempts[start].config);
    const double gain = model.expected_gain(config) * std::pow(kDiscountPerField, fields.size());
    prospects_.push_back({std::move(config), start, std::move(fields), gain});
  }
  std::ranges::stable_sort(prospects_, std::greater(), &Prospect::gain);
  return prospects_;
}

void ScheduleProposer::update(Tree& tree) {
  if (!untried_seeds(tree).empty()) {
    for (const std::size_t plan : tree.open_plans(name()))
      tree.plans[plan].state = PlanState::kPruned;
    tree.plans.push_back({.proposer = std::string(name()),
                          .text = "Try the cost model's candidates",
                          .priority = 1});
    return;
  }

  const std::vector<Prospect>& ranked = prospects(tree);
  const auto priority_of = [&](const Prospect& one) { return one.gain / ranked.front().gain; };
  std::vector<std::size_t> open = tree.open_plans(name());
  for (const Prospect& prospect :
       std::span(ranked).first(std::min(ranked.size(), kPlansInserted))) {
    const auto is_planned = [&](std::size_t i) {
      return covers(tree, tree.plans[i], prospect.config);
    };
    if (priority_of(prospect) < kWorthRefining || std::ranges::any_of(open, is_planned)) continue;
    open.push_back(tree.plans.size());
    tree.plans.push_back({.start = prospect.start,
                          .proposer = std::string(name()),
                          .text = fmt::format("Vary {}", fmt::join(prospect.fields, ", ")),
                          .fields = prospect.fields,
                          .difficulty = std::min<int>(prospect.fields.size(), 5)});
  }
  for (const std::size_t i : open) {
    Plan& plan = tree.plans[i];
    const auto best = std::ranges::find_if(
        ranked, [&](const Prospect& prospect) { return covers(tree, plan, prospect.config); });
    plan.priority = best == ranked.end() ? 0 : priority_of(*best);
    if (plan.priority < kWorthKeeping) plan.state = PlanState::kPruned;
  }
}

std::optional<Proposal> ScheduleProposer::refine(const Tree& tree, std::size_t plan) {
  if (tree.plans[plan].fields.empty()) {
    const std::vector<Config> seeds = untried_seeds(tree);
    if (seeds.empty()) return std::nullopt;
    return Proposal{.config = seeds.front(), .likely_next = {seeds.begin() + 1, seeds.end()}};
  }

  const std::vector<Prospect>& ranked = prospects(tree);
  const auto best = std::ranges::find_if(
      ranked, [&](const Prospect& one) { return covers(tree, tree.plans[plan], one.config); });
  if (best == ranked.end() || best->gain < kWorthRefining * ranked.front().gain)
    return std::nullopt;
  Proposal proposal{.config = best->config};
  for (const Prospect& other : std::span(ranked).first(std::min(ranked.size(), kLikelyNext))) {
    if (&other != &*best) proposal.likely_next.push_back(other.config);
  }
  return proposal;
}

}  // namespace kiln::search
