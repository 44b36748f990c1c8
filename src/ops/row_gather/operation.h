#pragma once

#include "ops/operation.h"

namespace kiln::row_gather {
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}
