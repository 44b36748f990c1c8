#pragma once

#include "ops/mamba/descriptor.h"
#include "reference/mamba_workload.h"
#include "reference/problem.h"

namespace kiln::reference {

std::unique_ptr<Problem> make_mamba_problem(const mamba::Descriptor& descriptor,
                                            const MambaWorkload& workload,
                                            const KernelLoader& load);

std::vector<KernelSpec> mamba_kernels(const mamba::Descriptor& descriptor);

}  // namespace kiln::reference
