#include "search/session.h"

#include <utility>

#include "compiler/compiler.h"
#include "render/render.h"
#include "runtime/serving_plan.h"
#include "search/gate.h"
#include "support/error.h"

namespace kiln::search {
namespace {

std::string build_of(const Operation& operation, const Config& guess, const Target& target) {
  std::string sources;
  for (const KernelSpec& spec : operation.kernels(guess, target)) sources += render(spec);
  return fmt::format("{:.16} NVRTC {}", binary_key(sources, target.arch), compiler_info().version);
}

// The stored tree, or one that has no plans yet.
Tree open_tree(cache::SearchStore& searches, const Operation& operation, std::size_t index,
               const Target& target, const Json& workload) {
  const Bucket bucket = operation.buckets().at(index);
  const cache::TuningKey key = tuning_key(operation, bucket, target);
  const std::string build = build_of(operation, operation.candidates(index, target).at(0), target);
  std::optional<Tree> stored = find_tree(searches, key);
  if (!stored) {
    return {.key = key,
            .arch = target.arch,
            .build = build,
            .workload = workload.is_null() ? bucket.workload : workload};
  }
  if (stored->build != build) {
    fail(KILN_INVALID_ARGUMENT,
         "bucket {} was searched with another release's kernels or another NVRTC, so its times no "
         "longer hold; run `kiln search forget` to start again",
         bucket.name);
  }
  if (!workload.is_null() && workload != stored->workload) {
    fail(KILN_INVALID_ARGUMENT,
         "bucket {} has been searched on the workload {}; leave out --workload to go on, or run "
         "`kiln search forget` to start again",
         bucket.name, stored->workload.dump());
  }
  return std::move(*stored);
}

}  // namespace

Session::Session(const Operation& operation, std::size_t bucket, const Target& target,
                 cache::Store& store, const SessionOptions& options, OnAttempt on_attempt)
    : operation_(operation),
      bucket_(bucket),
      target_(target),
      store_(store),
      on_attempt_(std::move(on_attempt)),
      claim_(store.path(), operation.descriptor().dump(), operation.buckets().at(bucket).name),
      searches_(store.path()),
      tree_(open_tree(searches_, operation, bucket, target, options.workload)),
      judge_(operation, tree_.workload, target, options.device, store, options.limits),
      reported_(tree_.attempts.size()) {
  if (tree_.plans.empty()) plant();
  find_serving();
  save();
}

void Session::plant() {
  const Config guess = operation_.candidates(bucket_, target_).at(0);
  const TrialResult result = judge_.time(guess);
  if (!result.passed()) {
    fail(KILN_INTERNAL_ERROR, "the best guess of bucket {} did not pass, so no search starts: {}",
         tree_.key.bucket, result.detail);
  }
  tree_.floor_us = floor_us(result.work);
  tree_.idle_kernels = result.idle_kernels;
  tree_.plans = {{.proposer = "kiln", .text = "The best guess", .state = PlanState::kClosed}};
  tree_.attempts = {{.config = guess,
                     .outcome = result.outcome,
                     .us = result.us,
                     .registers = judge_.registers(guess)}};
}

void Session::find_serving() {
  const std::optional<Config> recorded = recorded_config(store_, operation_, bucket_, target_);
  if (!recorded) return;
  const std::optional<std::size_t> known = tree_.find(*recorded);
  serving_ =
      known && tree_.attempts[*known].passed()
          ? *known
          : add_lone_attempt({.proposer = "kiln", .text = "The tuning record's winner"}, *recorded);
  if (tree_.attempts[serving_].passed()) return;
  fail(KILN_INTERNAL_ERROR,
       "what serves bucket {} did not pass ({}); run `kiln tune --force`, or raise --time-limit",
       tree_.key.bucket, tree_.attempts[serving_].summary());
}

std::size_t Session::add_lone_attempt(Plan plan, const Config& config) {
  plan.state = PlanState::kClosed;
  tree_.plans.push_back(std::move(plan));
  return evaluate(tree_, tree_.plans.size() - 1, {.config = config}, judge_);
}

bool Session::explore(Proposer& proposer, const Budget& budget) {
  const bool plans_left = search::explore(tree_, proposer, judge_, budget, [&] { save(); });
  save();
  return plans_left;
}

void Session::settle() {
  if (const auto winner = find_winner(tree_, Source::kRendered, serving_, judge_)) {
    note_build(*winner);
    serving_ = *winner;
    tree_.adoptions.clear();
    searches_.change_record(tree_.key, record_of(tree_, *winner), tree_text(tree_));
  }
  if (const auto winner = find_winner(tree_, Source::kEdited, serving_, judge_))
    note_build(*winner);
  save();
}

std::size_t Session::try_edit(const Config& config, const std::string& description) {
  const std::size_t attempt =
      add_lone_attempt({.start = serving_, .proposer = "hand", .text = description}, config);
  if (tree_.attempts[attempt].passed() && contest(tree_, attempt, serving_, judge_)) {
    note_build(attempt);
  }
  save();
  return attempt;
}

void Session::note_build(std::size_t winner) {
  Attempt& attempt = tree_.attempts[winner];
  attempt.checked_build =
      compiler_versions(store_, operation_.kernels(attempt.config, target_), target_);
}

void Session::save() {
  searches_.put({tree_.key, tree_text(tree_)});
  while (reported_ < tree_.attempts.size()) on_attempt_(tree_, reported_++);
}

}  // namespace kiln::search
