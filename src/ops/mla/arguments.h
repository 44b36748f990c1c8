#pragma once

#include <kiln/attention.h>

#include "ops/mla/descriptor.h"
#include "ops/operation.h"

namespace kiln::mla {

// Sparse attention reports no requests.
Limits validate_arguments(const Descriptor& descriptor, const kiln_mla_args& args, int device);

}  // namespace kiln::mla
