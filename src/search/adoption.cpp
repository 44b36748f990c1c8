#include "search/adoption.h"

#include "ops/edits.h"
#include "runtime/serving_plan.h"
#include "search/stored_trees.h"
#include "support/error.h"

namespace kiln::search {
namespace {

std::optional<std::size_t> chosen_edit(const Tree& tree, const Config& serving,
                                       std::optional<std::size_t> attempt) {
  if (!attempt) return tree.waiting_edit(serving);
  if (*attempt >= tree.attempts.size() || !tree.attempts[*attempt].is_winning_edit()) {
    fail(KILN_INVALID_ARGUMENT,
         "--attempt is {}, which in bucket {} is no edit that won at the gate; `kiln search show` "
         "marks those",
         *attempt, tree.key.bucket);
  }
  return tree.has_beaten(*attempt, serving) ? attempt : std::nullopt;
}

std::optional<Change> adopt_in(cache::SearchStore& searches, Tree& tree, const Operation& operation,
                               const Config& serving, std::optional<std::size_t> attempt) {
  const std::optional<std::size_t> winner = chosen_edit(tree, serving, attempt);
  if (!winner) return std::nullopt;
  const Config config = tree.attempts[*winner].config;
  // It refuses an edit of another release's source.
  static_cast<void>(operation.kernels(config, target_of(tree)));
  const std::optional<cache::TuningRecord> replaced = searches.find_record(tree.key);
  if (replaced && replaced->config == config.dump()) return std::nullopt;
  tree.adoptions.push_back(
      {.attempt = *winner, .replaced = replaced.value_or(cache::TuningRecord())});
  searches.change_record(tree.key, record_of(tree, *winner), tree_text(tree));
  return Change{tree.key, config};
}

Change undo_in(cache::SearchStore& searches, const cache::TuningRecord& adopted) {
  const cache::TuningKey& key = adopted.key;
  const BucketClaim claim(searches.path(), key.descriptor, key.bucket);
  std::optional<Tree> tree = find_tree(searches, key);
  if (tree && !tree->adoptions.empty()) {
    Adoption last = tree->adoptions.back();
    tree->adoptions.pop_back();
    last.replaced.key = key;
    const bool restores = !last.replaced.config.empty() &&
                          tree->attempts[last.attempt].config.dump() == adopted.config;
    searches.change_record(key, restores ? std::optional(last.replaced) : std::nullopt,
                           tree_text(*tree));
    return {key, restores ? Json::parse(last.replaced.config) : Json()};
  }
  searches.change_record(key, std::nullopt, std::nullopt);
  return {key, Json()};
}

}  // namespace

std::vector<Change> adopt(cache::SearchStore& searches, const cache::Store& store,
                          const Operation& operation, std::string_view bucket,
                          std::optional<std::size_t> attempt) {
  std::vector<Change> changes;
  const std::string descriptor = operation.descriptor().dump();
  const std::vector<Bucket> buckets = operation.buckets();
  for (std::size_t i = 0; i < buckets.size(); ++i) {
    const std::string& name = buckets[i].name;
    if ((!bucket.empty() && name != bucket) || searches.list(descriptor, name).empty()) continue;
    const BucketClaim claim(searches.path(), descriptor, name);
    for (Tree& tree : trees_of(searches, operation, name)) {
      const Config serving =
          recorded_config(store, operation, i, target_of(tree)).value_or(tree.attempts[0].config);
      if (auto change = adopt_in(searches, tree, operation, serving, attempt))
        changes.push_back(*change);
    }
  }
  return changes;
}

std::vector<Change> undo(cache::SearchStore& searches, const Operation& operation,
                         std::string_view bucket) {
  std::vector<Change> changes;
  for (const cache::TuningRecord& record : searches.list_records(operation.descriptor().dump())) {
    if (!bucket.empty() && record.key.bucket != bucket) continue;
    if (is_edited(Json::parse(record.config, nullptr, /*allow_exceptions=*/false))) {
      changes.push_back(undo_in(searches, record));
    }
  }
  return changes;
}

}  // namespace kiln::search
