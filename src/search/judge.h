#pragma once

#include <span>
#include <vector>

#include "search/tree.h"

namespace kiln::search {

// How a search learns about programs.
class Judge {
 public:
  virtual ~Judge() = default;

  // Compiles, checks and times it on the search's workload, unless the compiler's report rules it
  // out. `likely_next` may be compiled beside it.
  virtual Attempt measure(const Config& config, std::span<const Config> likely_next) = 0;

  // Checks and times it again, whatever the compiler reported.
  virtual TrialResult time(const Config& config) = 0;

  // Checks it on fresh inputs, and on lengths that it was not timed on.
  virtual TrialResult audit(const Config& config) = 0;
};

}  // namespace kiln::search
