// What a model may answer. A reply that is unusable throws KILN_INVALID_ARGUMENT, in words for it.
#pragma once

#include <string_view>

#include "search/program.h"
#include "search/tree.h"

namespace kiln::search {

inline constexpr int kMostPlansInserted = 3;

Json plans_schema(const Tree& tree);

// Inserts plans, and rescores and prunes the proposer's open ones, or else changes nothing.
void apply_plans_reply(Tree& tree, std::string_view proposer, std::string_view reply);

Json attempt_schema(const Program& program);

Config config_of_reply(const Program& program, std::string_view reply);

}  // namespace kiln::search
