// All that a model is told.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "search/program.h"
#include "search/space.h"
#include "search/tree.h"

namespace kiln::search {

std::string_view standing_instructions();

// The task and an attempt's program. Both requests start with it, so that a server can cache it.
std::string program_prompt(const Tree& tree, std::size_t attempt, const Program& program,
                           const FieldValues& values);

// The tree, and the request to update it.
std::string plans_prompt(const Tree& tree, std::string_view proposer);

// The request for a plan's first attempt.
std::string attempt_prompt(const Plan& plan);

// What became of an attempt, and the request for the next.
std::string feedback_prompt(const Tree& tree, std::size_t attempt);

}  // namespace kiln::search
