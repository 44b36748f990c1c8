#pragma once

#include <kiln/sparse.h>

#include "ops/indexer/descriptor.h"
#include "ops/operation.h"

namespace kiln::indexer {

// Checks the tensors against the descriptor and each other, and returns the batch's size.
Limits validate_arguments(const Descriptor& descriptor, const kiln_indexer_args& args, int device);

}  // namespace kiln::indexer
