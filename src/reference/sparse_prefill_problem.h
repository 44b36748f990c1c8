// The two-phase prefill has attention's workloads, inputs and reference.
#pragma once

#include "ops/sparse_prefill/descriptor.h"
#include "reference/attention_problem.h"

namespace kiln::reference {

std::vector<Json> sparse_prefill_edge_workloads(const sparse_prefill::Descriptor& descriptor);

std::unique_ptr<Problem> make_sparse_prefill_problem(const sparse_prefill::Descriptor& descriptor,
                                                     const AttentionWorkload& workload,
                                                     const KernelLoader& load);

}  // namespace kiln::reference
