#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "ops/operation.h"

namespace kiln::search {

// `text` is what `kiln render` printed, or one kernel of it, since edited. Returns `configs`, each
// with the edits of those kernels that it has. A changed source is an edit of the kernel that it is
// most like. Throws KILN_INVALID_ARGUMENT if nothing is changed, or a source is like none of them.
std::vector<Config> with_hand_edits(const Operation& operation, std::span<const Config> configs,
                                    const Target& target, std::string_view text);

}  // namespace kiln::search
