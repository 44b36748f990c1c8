#pragma once

#include <kiln/placement.h>

#include "ops/operation.h"
#include "ops/placement/descriptor.h"
#include "placement/params.h"

namespace kiln::placement {

// Of one rank. Those of all ranks then sum to an int.
constexpr int kMaxPairs = 1 << 22;

// A run without tokens has work to do, and so counts as one of a single token.
inline Limits limits_of(std::int64_t tokens) { return {.max_tokens = tokens > 0 ? tokens : 1}; }

// Checks the tensors against the descriptor and each other, and returns the batch's size.
Limits validate_arguments(const Descriptor& descriptor, const kiln_placement_args& args,
                          int device);

// Without the tiles and the workspace.
Params params_of(const kiln_placement_args& args);

}  // namespace kiln::placement
