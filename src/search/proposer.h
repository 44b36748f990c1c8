#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "search/tree.h"

namespace kiln::search {

struct Proposal {
  Config config;                    // null if it is unusable
  std::string flaw;                 // why it is
  std::string words;                // kept as Attempt::proposal
  std::vector<Config> likely_next;  // worth compiling beside it, on cores that would idle
};

// Decides what a search tries. It keeps nothing that the tree does not hold, so a search resumes
// where it stopped.
class Proposer {
 public:
  virtual ~Proposer() = default;

  // Marks its plans.
  [[nodiscard]] virtual std::string_view name() const = 0;

  // Inserts plans, and rescores and prunes its open ones. Leaving none open ends the search.
  virtual void update(Tree& tree) = 0;

  // The plan's next attempt, or nothing if the plan is spent. A plan that update() has just left
  // open is not.
  virtual std::optional<Proposal> refine(const Tree& tree, std::size_t plan) = 0;
};

}  // namespace kiln::search
