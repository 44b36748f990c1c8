#pragma once

#include <cstddef>
#include <functional>
#include <limits>

#include "search/judge.h"
#include "search/proposer.h"
#include "tuner/channel.h"

namespace kiln::search {

struct Budget {
  Deadline deadline = Deadline::max();  // no attempt starts after it
  std::size_t evaluations = std::numeric_limits<std::size_t>::max();
  std::size_t patience = 5;  // the attempts in a row that may gain nothing before a plan closes
};

// Adds the proposal's attempt to the plan, and returns its index.
std::size_t evaluate(Tree& tree, std::size_t plan, const Proposal& proposal, Judge& judge);

// Selects the most promising open plan, refines it until it stagnates, lets the proposer update the
// tree, and so on. `on_change` follows each update and attempt. False if the proposer ran out of
// plans before the budget ended.
bool explore(Tree& tree, Proposer& proposer, Judge& judge, const Budget& budget,
             const std::function<void()>& on_change);

}  // namespace kiln::search
