#include "search/explore.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "ops/edits.h"

namespace kiln::search {
namespace {

bool has_stagnated(const Tree& tree, std::size_t plan, std::size_t patience) {
  double best_us = tree.attempts[tree.plans[plan].start].us;
  std::size_t fruitless = 0;
  for (const std::size_t i : tree.attempts_of(plan)) {
    const Attempt& attempt = tree.attempts[i];
    const bool gained = attempt.passed() && attempt.us < best_us;
    if (gained) best_us = attempt.us;
    fruitless = gained ? 0 : fruitless + 1;
  }
  return fruitless >= patience;
}

// The plan that an earlier run was refining when it stopped.
std::optional<std::size_t> unfinished_plan(const Tree& tree, const Proposer& proposer) {
  for (const std::size_t plan : tree.open_plans(proposer.name())) {
    if (!tree.attempts_of(plan).empty()) return plan;
  }
  return std::nullopt;
}

std::optional<std::size_t> most_promising(const Tree& tree, const Proposer& proposer) {
  const std::vector<std::size_t> open = tree.open_plans(proposer.name());
  if (open.empty()) return std::nullopt;
  return std::ranges::min(open, {}, [&](std::size_t plan) {
    return std::pair(-tree.plans[plan].priority, tree.plans[plan].difficulty);
  });
}

Proposal unless_repeated(const Tree& tree, Proposal proposal) {
  const auto earlier = proposal.config.is_null() ? std::nullopt : tree.find(proposal.config);
  if (!earlier) return proposal;
  return {.flaw = fmt::format("the same program as attempt {}, which gave {}", *earlier,
                              tree.attempts[*earlier].summary()),
          .words = proposal.words};
}

Attempt examine(const Tree& tree, std::size_t plan, const Proposal& proposal, Judge& judge) {
  if (proposal.config.is_null()) return {.detail = proposal.flaw};
  Attempt attempt = judge.measure(proposal.config, proposal.likely_next);
  // Later plans may start from a plan's best, so an edit is audited before it becomes that.
  const std::optional<std::size_t> best = tree.best_of(plan);
  if (attempt.passed() && is_edited(attempt.config) &&
      (!best || attempt.us < tree.attempts[*best].us)) {
    const TrialResult audit = judge.audit(attempt.config);
    attempt.outcome = audit.outcome;
    attempt.detail = audit.detail;
  }
  return attempt;
}

}  // namespace

std::size_t evaluate(Tree& tree, std::size_t plan, const Proposal& proposal, Judge& judge) {
  Attempt attempt = examine(tree, plan, proposal, judge);
  attempt.plan = plan;
  attempt.proposal = proposal.words;
  tree.attempts.push_back(std::move(attempt));
  return tree.attempts.size() - 1;
}

bool explore(Tree& tree, Proposer& proposer, Judge& judge, const Budget& budget,
             const std::function<void()>& on_change) {
  const std::size_t first = tree.attempts.size();
  std::optional<std::size_t> plan = unfinished_plan(tree, proposer);
  while (tree.attempts.size() - first < budget.evaluations &&
         time_until(budget.deadline) > Seconds(0)) {
    if (!plan) {
      proposer.update(tree);
      on_change();
      plan = most_promising(tree, proposer);
      if (!plan) return false;
      continue;
    }
    const std::optional<Proposal> proposal =
        has_stagnated(tree, *plan, budget.patience) ? std::nullopt : proposer.refine(tree, *plan);
    if (proposal) {
      evaluate(tree, *plan, unless_repeated(tree, *proposal), judge);
      on_change();
    } else {
      tree.plans[*plan].state = PlanState::kClosed;
      plan.reset();
    }
  }
  return true;
}

}  // namespace kiln::search
