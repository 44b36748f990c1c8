// A workload is a row's "tokens" on each rank, and these "options":
//
//   routing       "skewed", the default: log-normal shares, the busiest several times the mean.
//                 "even"; "one_rank": only one rank's experts; "ties": equal counts abound
//   slots         4, or as many as a rank has experts if those are fewer. -1: that many
//   row_multiple  1
//   ragged        ranks differ in their tokens, some ids are no expert, and some counts are short
//   strided       ids are int64, and the matrices are transposed or have gaps
#pragma once

#include "reference/problem.h"

namespace kiln::reference {

Limits placement_limits(const Json& workload);

std::vector<Json> placement_edge_workloads(const Json& descriptor);

// Only the very integers of its reference pass.
std::unique_ptr<Problem> make_placement_problem(const Json& descriptor, const Json& workload,
                                                const KernelLoader& load);

}  // namespace kiln::reference
