// The only way by which edited source comes to serve, and the way back. Neither needs a GPU.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "cache/searches.h"
#include "cache/store.h"
#include "search/tree.h"

namespace kiln::search {

struct Change {
  cache::TuningKey key;
  Config config;  // of the record that now stands, or null if there is none
};

// Records each search's fastest edit that has beaten what `store` serves, or else `attempt` if it
// has. An empty `bucket` stands for all.
std::vector<Change> adopt(cache::SearchStore& searches, const cache::Store& store,
                          const Operation& operation, std::string_view bucket,
                          std::optional<std::size_t> attempt);

// Puts back the record that each adopted edit replaced. One whose search is forgotten is removed.
std::vector<Change> undo(cache::SearchStore& searches, const Operation& operation,
                         std::string_view bucket);

}  // namespace kiln::search
