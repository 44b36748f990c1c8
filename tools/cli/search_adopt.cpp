// The search commands that change the cache without a GPU.

#include <fmt/format.h>

#include "inputs.h"
#include "inspect/text.h"
#include "output.h"
#include "search.h"
#include "search/adoption.h"
#include "search/stored_trees.h"

namespace kiln::cli {
namespace {

std::unique_ptr<Operation> read_searched(const Options& options) {
  std::unique_ptr<Operation> operation = read_operation(options);
  if (!options.bucket.empty()) named_bucket(*operation, options);
  return operation;
}

Exit report(const Options& options, const std::vector<search::Change>& changes,
            const char* if_none) {
  Json list = Json::array();
  for (const auto& [key, config] : changes) {
    list.push_back({{"bucket", key.bucket}, {"gpu", key.gpu}, {"config", config}});
    if (options.json) continue;
    const std::string now =
        config.is_null() ? "no record" : "recorded " + config_changes(config, Json::object());
    fmt::print("{}\n", inspect::printable(fmt::format("{} on {}: {}", key.bucket, key.gpu, now)));
  }
  if (options.json) print_json({{"changed", list}});
  if (!changes.empty()) return Exit::kDone;
  fmt::print(stderr, "kiln: {}\n", if_none);
  return Exit::kFailed;
}

}  // namespace

Exit search_adopt_command(const Options& options, const SearchFlags& flags) {
  const std::unique_ptr<Operation> operation = read_searched(options);
  cache::SearchStore searches(cache_path(options));
  return report(
      options,
      search::adopt(searches, open_store(options), *operation, options.bucket, flags.attempt),
      "no edit has beaten what serves now; `kiln search DESC --evaluations 0` sends the fastest "
      "through the gate again");
}

Exit search_undo_command(const Options& options, const SearchFlags& /*flags*/) {
  const std::unique_ptr<Operation> operation = read_searched(options);
  cache::SearchStore searches(cache_path(options));
  return report(options, search::undo(searches, *operation, options.bucket),
                "the writable cache records no adopted edit of this operation");
}

Exit search_forget_command(const Options& options, const SearchFlags& /*flags*/) {
  const std::unique_ptr<Operation> operation = read_searched(options);
  const std::string descriptor = operation->descriptor().dump();
  cache::SearchStore searches(cache_path(options));
  int forgotten = 0;
  for (const Bucket& bucket : operation->buckets()) {
    if (!options.bucket.empty() && bucket.name != options.bucket) continue;
    if (searches.list(descriptor, bucket.name).empty()) continue;
    const search::BucketClaim claim(searches.path(), descriptor, bucket.name);
    forgotten += searches.erase(descriptor, bucket.name);
  }
  if (options.json) {
    print_json({{"forgotten", forgotten}});
  } else {
    fmt::print("Removed {}\n", inspect::counted(forgotten, "search", "searches"));
  }
  return Exit::kDone;
}

}  // namespace kiln::cli
