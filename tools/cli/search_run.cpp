// The search commands that use the GPU.

#include <fmt/format.h>

#include <exception>
#include <numeric>

#include "inputs.h"
#include "inspect/text.h"
#include "ops/edits.h"
#include "output.h"
#include "reference/problem.h"
#include "runtime/serving_plan.h"
#include "search.h"
#include "search/hand_edit.h"
#include "search/schedule_proposer.h"
#include "search/session.h"
#include "support/error.h"

namespace kiln::cli {
namespace {

using search::Session;
using search::Tree;

// What the flags name, checked before anything slow starts.
struct Job {
  const Options& options;
  const SearchFlags& flags;
  std::unique_ptr<Operation> operation;
  Json workload;
  std::vector<std::size_t> buckets;
  Target target;
  cache::Store store;

  Job(const Options& options, const SearchFlags& flags)
      : options(options),
        flags(flags),
        operation(read_operation(options)),
        workload(flags.workload.empty() ? Json() : read_json(flags.workload, "--workload")),
        buckets(chosen_buckets()),
        target(gpu_target(options)),
        store(open_store(options)) {
    check_supported(*operation, target);
    for (const std::size_t bucket : buckets) {
      search::check_varied(operation->candidates(bucket, target).at(0), flags.varied);
    }
  }

  [[nodiscard]] std::vector<std::size_t> chosen_buckets() const {
    std::vector<std::size_t> all(operation->buckets().size());
    std::iota(all.begin(), all.end(), 0);
    if (workload.is_null()) {
      return options.bucket.empty() ? all : std::vector{named_bucket(*operation, options)};
    }
    Json row = operation->descriptor();
    if (workload.is_object()) row.update(workload);
    if (!workload.is_object() || workload_descriptor(row) != operation->descriptor()) {
      fail(KILN_INVALID_ARGUMENT, "--workload must hold only a batch, as {} does",
           operation->buckets().front().workload.dump());
    }
    const std::size_t own = operation->bucket_for(workload_limits(row));
    if (!options.bucket.empty() && named_bucket(*operation, options) != own) {
      fail(KILN_INVALID_ARGUMENT, "--workload falls in bucket {}; leave out --bucket",
           operation->buckets()[own].name);
    }
    return {own};
  }

  [[nodiscard]] Session open(std::size_t bucket) {
    if (!options.json) fmt::print("{}\n", operation->buckets()[bucket].name);
    return {*operation,
            bucket,
            target,
            store,
            {.device = options.device, .limits = options.limits, .workload = workload},
            [this](const Tree& tree, std::size_t attempt) {
              if (!options.json) fmt::print("{}\n", attempt_line(tree, attempt));
            }};
  }
};

search::Chat chat_of(const SearchFlags& flags) {
  if (flags.endpoint.url.empty()) return {};
  Endpoint endpoint = flags.endpoint;
  if (!flags.model_options.empty())
    endpoint.options = read_json(flags.model_options, "--model-options");
  if (!endpoint.options.is_object()) {
    fail(KILN_INVALID_ARGUMENT,
         "--model-options must be an object such as {{\"max_tokens\": 8000}}");
  }
  return connect_chat(endpoint);
}

std::unique_ptr<search::Proposer> make_proposer(const Job& job, std::size_t bucket,
                                                const Tree& tree, const search::Chat& chat) {
  if (chat) {
    return std::make_unique<search::ModelProposer>(
        *job.operation, job.target,
        search::legal_values(*job.operation, job.target, tree.idle_kernels), chat);
  }
  return std::make_unique<search::ScheduleProposer>(search::schedule_space(
      *job.operation, bucket, job.target, tree.idle_kernels, job.flags.varied));
}

Json attempt_json(const Tree& tree, std::size_t index) {
  const search::Attempt& attempt = tree.attempts[index];
  return {{"attempt", index},
          {"config", attempt.config},
          {"outcome", attempt.outcome},
          {"us", attempt.us},
          {"detail", attempt.detail}};
}

void print_edit_advice(const Tree& tree, std::size_t attempt) {
  fmt::print(
      "  Attempt {0} is an edit that won: {1}.\n  Read it with `kiln search show DESC --bucket {2} "
      "--attempt {0}`. It serves only after `kiln search adopt DESC`.\n",
      attempt, tree.attempts[attempt].detail, tree.key.bucket);
}

Json search_bucket(Job& job, std::size_t bucket, const search::Budget& budget,
                   const search::Chat& chat) {
  Session session = job.open(bucket);
  const Tree& tree = session.tree();
  const std::size_t served = session.serving();
  bool plans_left = true;
  std::exception_ptr failure;
  try {
    plans_left = session.explore(*make_proposer(job, bucket, tree, chat), budget);
  } catch (const Error&) {
    // An endpoint that fails after an hour must not hide what was found.
    failure = std::current_exception();
  }
  session.settle();
  const std::size_t serving = session.serving();
  const std::size_t edit = tree.waiting_edit(tree.attempts[serving].config).value_or(serving);
  const bool edit_waits = edit != serving;

  if (!job.options.json) {
    fmt::print("  {} attempt {}: {}, {:.2f}x the best guess's speed, after {}{}\n",
               serving == served ? "Kept" : "Recorded", serving, tree.attempts[serving].summary(),
               tree.attempts[0].us / tree.attempts[serving].us,
               inspect::counted(tree.attempts.size(), "evaluation", "evaluations"),
               plans_left ? "" : ", which are all that there are");
    if (edit_waits) print_edit_advice(tree, edit);
  }
  if (failure) std::rethrow_exception(failure);
  return {{"name", tree.key.bucket},
          {"evaluations", tree.attempts.size()},
          {"exhausted", !plans_left},
          {"best_guess_us", tree.attempts[0].us},
          {"recorded", serving != served},
          {"serving", attempt_json(tree, serving)},
          {"edit", edit_waits ? attempt_json(tree, edit) : Json()}};
}

// Those that `kiln render` prints with the same flags.
std::vector<Config> rendered_configs(Job& job) {
  const Operation& operation = *job.operation;
  if (job.options.config.empty()) return plan_serving(job.store, operation, job.target).configs;
  std::vector<Config> configs(operation.buckets().size(),
                              given_config(operation, job.options, job.target));
  return configs;
}

}  // namespace

Exit search_command(const Options& options, const SearchFlags& flags) {
  if (options.input.empty()) {
    fail(KILN_INVALID_ARGUMENT, "DESC is required; `kiln search --help` has the rest");
  }
  const search::Chat chat = chat_of(flags);
  Job job(options, flags);
  if (chat) require_editable(*job.operation);

  const bool is_timed = flags.has_budget || !flags.evaluations;
  const Deadline end = deadline_in(options.budget);
  auto sharers = static_cast<double>(job.buckets.size());
  Json reports = Json::array();
  for (const std::size_t bucket : job.buckets) {
    search::Budget budget{.patience = flags.patience};
    if (is_timed) budget.deadline = deadline_in(time_until(end) / sharers--);
    if (flags.evaluations) budget.evaluations = *flags.evaluations;
    reports.push_back(search_bucket(job, bucket, budget, chat));
  }
  if (options.json) print_json({{"gpu", job.target.gpu}, {"buckets", reports}});
  return Exit::kDone;
}

Exit search_try_command(const Options& options, const SearchFlags& flags) {
  const std::string text = read_source(flags.file);
  Job job(options, flags);
  const std::vector<Config> rendered = rendered_configs(job);
  const std::vector<Config> edited =
      search::with_hand_edits(*job.operation, rendered, job.target, text);
  std::erase_if(job.buckets,
                [&](std::size_t bucket) { return edited[bucket] == rendered[bucket]; });
  if (job.buckets.empty()) {
    fail(KILN_INVALID_ARGUMENT,
         "FILE changes only kernels of other buckets; edit what `kiln render --bucket` prints");
  }

  bool any_won = false;
  Json reports = Json::array();
  for (const std::size_t bucket : job.buckets) {
    Session session = job.open(bucket);
    const Tree& tree = session.tree();
    const std::size_t index = session.try_edit(
        edited[bucket], "The edits in " + std::filesystem::path(flags.file).filename().string());
    const search::Attempt& attempt = tree.attempts[index];
    const bool won = attempt.standing == search::Standing::kWon;
    any_won |= won;
    reports.push_back({{"name", tree.key.bucket},
                       {"won", won},
                       {"serving", attempt_json(tree, session.serving())},
                       {"edit", attempt_json(tree, index)}});
    if (options.json) continue;
    if (won) {
      print_edit_advice(tree, index);
    } else {
      fmt::print("  It did not win: {}\n", printable_lines(attempt.detail));
    }
  }
  if (options.json) print_json({{"gpu", job.target.gpu}, {"buckets", reports}});
  return any_won ? Exit::kDone : Exit::kFailed;
}

}  // namespace kiln::cli
