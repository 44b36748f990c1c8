// row_gather_lookups.h lists a workload's options.
#pragma once

#include "reference/problem.h"

namespace kiln::reference {

Limits row_gather_limits(const Json& workload);

std::vector<Json> row_gather_edge_workloads(const Json& descriptor);

// Only the very bits of its reference pass.
std::unique_ptr<Problem> make_row_gather_problem(const Json& descriptor, const Json& workload,
                                                 const KernelLoader& load);

}  // namespace kiln::reference
