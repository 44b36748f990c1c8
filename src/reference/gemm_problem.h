#pragma once

#include <memory>
#include <vector>

#include "reference/problem.h"

namespace kiln::reference {

// A workload has "tokens", and the options "strided", "omit_bias" and "omit_residual".
std::unique_ptr<Problem> make_gemm_problem(const Json& descriptor, const Json& workload,
                                           const KernelLoader& load);
std::vector<Json> gemm_edge_workloads(const Json& descriptor);
std::vector<KernelSpec> gemm_kernels(const Json& descriptor);
Limits gemm_limits(const Json& workload);

}  // namespace kiln::reference
