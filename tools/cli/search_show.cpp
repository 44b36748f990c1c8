// The search commands that only read.

#include <fmt/format.h>

#include "inputs.h"
#include "inspect/text.h"
#include "ops/edits.h"
#include "output.h"
#include "search.h"
#include "search/space.h"
#include "search/stored_trees.h"
#include "support/error.h"
#include "support/log.h"

namespace kiln::cli {
namespace {

using search::Tree;

std::vector<Tree> read_trees(const Operation& operation, const Options& options) {
  if (!options.bucket.empty()) named_bucket(operation, options);
  cache::SearchStore searches(cache_path(options));
  return search::trees_of(searches, operation, options.bucket);
}

void print_heading(const Tree& tree) {
  fmt::print("{} on {}: {}, floor {:.2f} us\n", tree.key.bucket, inspect::printable(tree.key.gpu),
             tree.workload.dump(), tree.floor_us);
}

void print_outline(const Tree& tree) {
  for (const auto [index, depth] : tree.outline()) {
    const search::Plan& plan = tree.plans[index];
    const std::string indent(2 * std::min(depth, 20), ' ');
    fmt::print("{}Plan {} ({}, {}): {}\n", indent, index, inspect::printable(plan.proposer),
               search::state_name(plan.state), inspect::printable(plan.text));
    for (const std::size_t attempt : tree.attempts_of(index)) {
      fmt::print("{}{}\n", indent, attempt_line(tree, attempt));
    }
  }
}

Json show_attempt(const Operation& operation, const Tree& tree, std::size_t index, bool as_json) {
  if (index >= tree.attempts.size()) {
    fail(KILN_INVALID_ARGUMENT, "--attempt is {}, but the last of bucket {} is {}", index,
         tree.key.bucket, tree.attempts.size() - 1);
  }
  const search::Attempt& attempt = tree.attempts[index];
  const std::string patch =
      is_edited(attempt.config) ? patch_of(operation, attempt.config, search::target_of(tree)) : "";
  if (!as_json) {
    fmt::print("{}\nPlan {}: {}\nTiles: {}\n", attempt_line(tree, index), attempt.plan,
               inspect::printable(tree.plans[attempt.plan].text),
               without_edits(attempt.config).dump());
    for (const std::string& text :
         {attempt.detail, attempt.config.is_null() ? attempt.proposal : patch}) {
      if (!text.empty()) fmt::print("{}\n", printable_lines(text));
    }
  }
  Json shown = search::tree_json(tree)["attempts"][index];
  shown["patch"] = patch;
  return shown;
}

}  // namespace

std::string attempt_line(const Tree& tree, std::size_t attempt) {
  const search::Attempt& own = tree.attempts[attempt];
  const char* verdict = own.standing == search::Standing::kWon      ? "  [won]"
                        : own.standing == search::Standing::kNoGain ? "  [no gain]"
                                                                    : "";
  return inspect::printable(own.passed() ? fmt::format("{:5} {:>12}  {}{}", attempt, own.summary(),
                                                       tree.label(attempt), verdict)
                                         : fmt::format("{:5} {:12}  {}  {:.200}", attempt, "",
                                                       tree.label(attempt), own.summary()));
}

Exit search_show_command(const Options& options, const SearchFlags& flags) {
  const std::unique_ptr<Operation> operation = read_operation(options);
  Json searches = Json::array();
  for (const Tree& tree : read_trees(*operation, options)) {
    if (!options.json) print_heading(tree);
    Json entry = {{"bucket", tree.key.bucket},
                  {"gpu", tree.key.gpu},
                  {"workload", tree.workload},
                  {"floor_us", tree.floor_us}};
    if (flags.attempt) {
      entry["attempt"] = show_attempt(*operation, tree, *flags.attempt, options.json);
    } else {
      const Json whole = search::tree_json(tree);
      entry.update({{"plans", whole["plans"]}, {"attempts", whole["attempts"]}});
      if (!options.json) print_outline(tree);
    }
    searches.push_back(entry);
  }
  if (options.json) {
    print_json({{"searches", searches}});
  } else if (searches.empty()) {
    fmt::print("No search of this operation is in {}\n", cache_path(options).string());
  }
  return Exit::kDone;
}

Exit search_space_command(const Options& options, const SearchFlags& flags) {
  const std::unique_ptr<Operation> operation = read_operation(options);
  const std::size_t bucket = named_bucket(*operation, options);
  const Target target = compile_target(options);
  Tree searched{.workload = operation->buckets()[bucket].workload};
  for (const Tree& tree : read_trees(*operation, options)) {
    if (tree.arch == target.arch) searched = tree;
  }
  std::vector<Config> configs =
      search::schedule_space(*operation, bucket, target, searched.idle_kernels, flags.varied)
          .around({}, flags.most + 1, [](const Config&) { return true; });
  if (configs.size() > flags.most) {
    configs.pop_back();
    log_warning("the space has more configs than these {}; raise --most", flags.most);
  }
  Json row = operation->descriptor();
  row.update(searched.workload);
  row.update({{"name", options.bucket}, {"configs", configs}});
  fmt::print("{}\n", row.dump());
  return Exit::kDone;
}

}  // namespace kiln::cli
