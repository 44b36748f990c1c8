#pragma once

#include "reference/residual_problem.h"

namespace kiln::reference {

// Beyond those of ResidualWorkload, a row's "options" are "blocks" (8), "summary" (false), "y"
// (true), "restart" (false) and "norm" (true).
std::unique_ptr<Problem> make_attn_res_problem(const Json& descriptor, const Json& workload,
                                               const KernelLoader& load);
std::vector<Json> attn_res_edge_workloads(const Json& descriptor);

// Here they are "blocks" (max_blocks) and "queries" (24).
std::unique_ptr<Problem> make_attn_res_summary_problem(const Json& descriptor, const Json& workload,
                                                       const KernelLoader& load);
std::vector<Json> attn_res_summary_edge_workloads(const Json& descriptor);

}  // namespace kiln::reference
