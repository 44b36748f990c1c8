#include "search/tree.h"

#include <algorithm>

#include "ops/config_text.h"
#include "ops/edits.h"
#include "support/error.h"

namespace kiln::cache {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TuningRecord, config, time_us, floor_us, candidates,
                                   compiler_version)

}  // namespace kiln::cache

namespace kiln::search {

NLOHMANN_JSON_SERIALIZE_ENUM(Standing, {{Standing::kUntested, "untested"},
                                        {Standing::kNoGain, "no gain"},
                                        {Standing::kWon, "won"}})
NLOHMANN_JSON_SERIALIZE_ENUM(PlanState, {{PlanState::kOpen, "open"},
                                         {PlanState::kClosed, "closed"},
                                         {PlanState::kPruned, "pruned"}})
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Attempt, plan, config, proposal, outcome, us, registers, detail,
                                   standing, rival, checked_build)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Plan, start, proposer, text, fields, priority, difficulty, state)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Adoption, attempt, replaced)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Tree, arch, build, workload, floor_us, idle_kernels, plans,
                                   attempts, adoptions)

namespace {

bool is_whole(const Tree& tree) {
  if (tree.attempts.empty() || tree.attempts[0].plan != 0 || !tree.attempts[0].passed())
    return false;
  const auto is_known = [&](const Adoption& one) { return one.attempt < tree.attempts.size(); };
  if (!std::ranges::all_of(tree.adoptions, is_known)) return false;
  const auto is_sound = [&](const Attempt& attempt) {
    return attempt.plan < tree.plans.size() && attempt.rival < tree.attempts.size() &&
           (!attempt.passed() || (attempt.us > 0 && attempt.config.is_object()));
  };
  if (!std::ranges::all_of(tree.attempts, is_sound)) return false;
  for (std::size_t plan = 1; plan < tree.plans.size(); ++plan) {
    const std::size_t start = tree.plans[plan].start;
    if (start >= tree.attempts.size() || tree.attempts[start].plan >= plan) return false;
  }
  return tree.plans[0].start == 0;
}

}  // namespace

std::string state_name(PlanState state) { return Json(state); }

bool Attempt::is_winning_edit() const { return standing == Standing::kWon && is_edited(config); }

std::string Attempt::summary() const {
  if (passed()) return fmt::format("{:.2f} us", us);
  return fmt::format("{}: {}", Json(outcome).get<std::string>(),
                     detail.substr(0, detail.find('\n')));
}

std::optional<std::size_t> Tree::find(const Config& config) const {
  for (std::size_t i = attempts.size(); i-- > 0;) {
    if (attempts[i].config == config) return i;
  }
  return std::nullopt;
}

std::vector<std::size_t> Tree::attempts_of(std::size_t plan) const {
  std::vector<std::size_t> own;
  for (std::size_t i = 0; i < attempts.size(); ++i) {
    if (attempts[i].plan == plan) own.push_back(i);
  }
  return own;
}

std::vector<std::size_t> Tree::ranking() const {
  std::vector<std::size_t> order;
  for (std::size_t i = 0; i < attempts.size(); ++i) {
    if (attempts[i].passed()) order.push_back(i);
  }
  std::ranges::stable_sort(order, {}, [&](std::size_t i) { return attempts[i].us; });
  return order;
}

std::optional<std::size_t> Tree::best_of(std::size_t plan) const {
  std::optional<std::size_t> best;
  for (const std::size_t i : attempts_of(plan)) {
    if (attempts[i].passed() && (!best || attempts[i].us < attempts[*best].us)) best = i;
  }
  return best;
}

bool Tree::has_beaten(std::size_t attempt, const Config& config) const {
  // Later contests may have made a ring of rivals.
  for (std::size_t steps = 0; steps < attempts.size(); ++steps) {
    if (attempts[attempt].standing != Standing::kWon) break;
    attempt = attempts[attempt].rival;
    if (attempts[attempt].config == config) return true;
  }
  return false;
}

std::optional<std::size_t> Tree::waiting_edit(const Config& serving) const {
  for (const std::size_t i : ranking()) {
    if (attempts[i].is_winning_edit() && has_beaten(i, serving)) return i;
  }
  return std::nullopt;
}

std::vector<std::size_t> Tree::open_plans(std::string_view proposer) const {
  std::vector<std::size_t> open;
  for (std::size_t i = 0; i < plans.size(); ++i) {
    if (plans[i].state == PlanState::kOpen && plans[i].proposer == proposer) open.push_back(i);
  }
  return open;
}

std::vector<OutlineRow> Tree::outline() const {
  std::vector<std::vector<std::size_t>> youngest_first(plans.size());
  for (std::size_t plan = plans.size() - 1; plan > 0; --plan) {
    youngest_first[attempts[plans[plan].start].plan].push_back(plan);
  }
  std::vector<OutlineRow> rows;
  for (std::vector<OutlineRow> waiting = {{0, 0}}; !waiting.empty();) {
    const OutlineRow row = rows.emplace_back(waiting.back());
    waiting.pop_back();
    for (const std::size_t child : youngest_first[row.plan])
      waiting.push_back({child, row.depth + 1});
  }
  return rows;
}

std::string Tree::label(std::size_t attempt) const {
  const Config& config = attempts[attempt].config;
  return config.is_null() ? "" : config_changes(config, attempts[0].config);
}

Json tree_json(const Tree& tree) { return tree; }

Tree parse_tree(const cache::TuningKey& key, std::string_view text) {
  try {
    Tree tree = Json::parse(text);
    tree.key = key;
    if (is_whole(tree)) return tree;
  } catch (const Json::exception&) {  // NOLINT(bugprone-empty-catch): reported below
  }
  fail(KILN_INTERNAL_ERROR,
       "the search of bucket {} is damaged, or is a later Kiln's; `kiln search forget` removes it",
       Json(key.bucket).dump(-1, ' ', true, Json::error_handler_t::replace));
}

}  // namespace kiln::search
