#pragma once

#include "reference/residual_problem.h"

namespace kiln::reference {

// Beyond those of ResidualWorkload, a row's "options" are "y" (true), "norm" (true) and "next":
// "sublayer"; "head", the model's last mix; or "nothing", which only updates the streams.
std::unique_ptr<Problem> make_mhc_problem(const Json& descriptor, const Json& workload,
                                          const KernelLoader& load);
std::vector<Json> mhc_edge_workloads(const Json& descriptor);

}  // namespace kiln::reference
