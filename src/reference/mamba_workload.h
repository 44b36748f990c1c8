#pragma once

#include "reference/state_workload.h"

namespace kiln::reference {

// These "options" join those of a StateWorkload.
struct MambaWorkload {
  StateWorkload batch;

  // "typical", as models are initialised; "weak", which forgets little in 64k tokens; "strong",
  // which forgets all at each token; "erratic", with steps from 1e-12 to 20.
  std::string decay;
  bool bare = false;     // without dt_bias and skip
  bool limited = false;  // dt_min and dt_max both bite
  bool float_norm = false;
  int max_q_len = 0;  // the hint, right or wrong. By default the true one, if no option is set
};

MambaWorkload parse_mamba_workload(const Json& workload);

std::vector<Json> mamba_edge_workloads();

}  // namespace kiln::reference
