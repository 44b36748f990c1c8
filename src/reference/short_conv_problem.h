#pragma once

#include "ops/short_conv/descriptor.h"
#include "reference/problem.h"
#include "reference/state_workload.h"

namespace kiln::reference {

// These "options" join those of a StateWorkload.
struct ShortConvWorkload {
  StateWorkload batch;

  bool bias = false;
  bool float_weights = false;
  bool compact_state = false;  // otherwise its channels are contiguous
};

ShortConvWorkload parse_short_conv_workload(const Json& workload);

std::vector<Json> short_conv_edge_workloads();

std::unique_ptr<Problem> make_short_conv_problem(const short_conv::Descriptor& descriptor,
                                                 const ShortConvWorkload& workload,
                                                 const KernelLoader& load);

std::vector<KernelSpec> short_conv_kernels(const short_conv::Descriptor& descriptor);

}  // namespace kiln::reference
