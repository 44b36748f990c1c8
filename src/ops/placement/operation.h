#pragma once

#include "ops/operation.h"

namespace kiln::placement {
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}
