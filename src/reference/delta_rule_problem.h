#pragma once

#include "reference/delta_rule_workload.h"
#include "reference/problem.h"

namespace kiln::reference {

std::vector<KernelSpec> delta_rule_kernels(const delta_rule::Descriptor& descriptor);

std::unique_ptr<Problem> make_delta_rule_problem(const delta_rule::Descriptor& descriptor,
                                                 const DeltaRuleWorkload& workload,
                                                 const KernelLoader& load);

}  // namespace kiln::reference
