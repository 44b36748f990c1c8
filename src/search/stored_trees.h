// Trees in a cache, and the tuning records that their winners become.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "cache/claim.h"
#include "cache/searches.h"
#include "search/tree.h"

namespace kiln::search {

// The sole right to change the searches of one bucket. Throws if another process has it.
class BucketClaim {
 public:
  BucketClaim(const std::filesystem::path& cache, std::string_view descriptor,
              std::string_view bucket);

 private:
  cache::Claim claim_;
};

std::optional<Tree> find_tree(cache::SearchStore& searches, const cache::TuningKey& key);

// Those of the operation's present templates, on any GPU, in the order of its buckets. An empty
// `bucket` stands for all.
std::vector<Tree> trees_of(cache::SearchStore& searches, const Operation& operation,
                           std::string_view bucket);

std::string tree_text(const Tree& tree);

// The GPU that it was measured on.
Target target_of(const Tree& tree);

// The record that makes an attempt that won at the gate serve.
cache::TuningRecord record_of(const Tree& tree, std::size_t winner);

}  // namespace kiln::search
