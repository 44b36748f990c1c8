// A program wins only if it is faster than its rival by more than the noise, and right on inputs
// and lengths that it was not timed on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "search/judge.h"

namespace kiln::search {

// Times both again in turns, which replaces their times, and audits a challenger that holds its
// lead. Sets its standing, or its failure. True if it won.
bool contest(Tree& tree, std::size_t challenger, std::size_t rival, Judge& judge);

enum class Source : std::uint8_t { kRendered, kEdited };

// Lets the fastest few attempts of that kind that seem to beat `rival` contest it, until one wins.
std::optional<std::size_t> find_winner(Tree& tree, Source source, std::size_t rival, Judge& judge);

}  // namespace kiln::search
