#pragma once

#include <memory>

#include "ops/operation.h"

namespace kiln::dense_gemm {

std::unique_ptr<Operation> make_operation(const Json& descriptor);

}  // namespace kiln::dense_gemm
