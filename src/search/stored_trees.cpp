#include "search/stored_trees.h"

#include "driver/context.h"
#include "support/error.h"
#include "tuner/protocol.h"
#include "tuner/tuner.h"

namespace kiln::search {

BucketClaim::BucketClaim(const std::filesystem::path& cache, std::string_view descriptor,
                         std::string_view bucket)
    : claim_(cache, fmt::format("search {} {}", descriptor, bucket), std::chrono::seconds(0)) {
  if (claim_.held()) return;
  fail(KILN_INTERNAL_ERROR,
       "cannot lock the search of bucket {} in {}: wait for the `kiln search` that is running, or "
       "make the folder writable",
       bucket, cache.string());
}

std::optional<Tree> find_tree(cache::SearchStore& searches, const cache::TuningKey& key) {
  for (const cache::StoredSearch& stored : searches.list(key.descriptor, key.bucket)) {
    if (stored.key == key) return parse_tree(key, stored.tree);
  }
  return std::nullopt;
}

std::vector<Tree> trees_of(cache::SearchStore& searches, const Operation& operation,
                           std::string_view bucket) {
  const std::string version = std::to_string(operation.template_version());
  std::vector<Tree> trees;
  for (const Bucket& one : operation.buckets()) {
    if (!bucket.empty() && one.name != bucket) continue;
    for (const cache::StoredSearch& stored :
         searches.list(operation.descriptor().dump(), one.name)) {
      if (stored.key.template_version == version)
        trees.push_back(parse_tree(stored.key, stored.tree));
    }
  }
  return trees;
}

std::string tree_text(const Tree& tree) { return to_line(tree_json(tree)); }

Target target_of(const Tree& tree) {
  Target target = arch_target(tree.arch);
  target.gpu = tree.key.gpu;
  target.sm_count = tree.key.sm_count;
  return target;
}

cache::TuningRecord record_of(const Tree& tree, std::size_t winner) {
  const auto candidate = [](const Attempt& attempt) {
    return Candidate{.config = attempt.config,
                     .result = {.outcome = attempt.outcome, .us = attempt.us}};
  };
  const Attempt& won = tree.attempts[winner];
  std::vector<Candidate> candidates = {candidate(tree.attempts[0])};
  if (winner != 0) candidates.push_back(candidate(won));
  return {.key = tree.key,
          .config = won.config.dump(),
          .time_us = won.us,
          .floor_us = tree.floor_us,
          .candidates = to_line(candidates_json(candidates)),
          .compiler_version = won.checked_build};
}

}  // namespace kiln::search
