#pragma once

#include "reference/residual_problem.h"

namespace kiln::reference {

// Beyond those of ResidualWorkload, a row's "options" are "y" (true) and "next": "sublayer";
// "head", a Mix without inject gates; or "nothing", which is Combine alone.
std::unique_ptr<Problem> make_hyper_connection_problem(const Json& descriptor, const Json& workload,
                                                       const KernelLoader& load);
std::vector<Json> hyper_connection_edge_workloads(const Json& descriptor);

}  // namespace kiln::reference
