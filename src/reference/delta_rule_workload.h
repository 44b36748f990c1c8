#pragma once

#include "ops/delta_rule/descriptor.h"
#include "reference/state_workload.h"

namespace kiln::reference {

struct DeltaRuleWorkload {
  StateWorkload batch;
  // "normal"; "strongest", "weak" or "none" everywhere; or "erratic", which jumps between extremes.
  std::string decays;
  std::string betas;        // "normal", "full" or "faint"
  bool alike_keys = false;  // all nearly parallel
  int drafts = 0;           // of each request, at most
  int max_q_len = 0;        // by default the true one
  float scale = 0;

  [[nodiscard]] Limits limits() const { return batch.limits(); }
};

DeltaRuleWorkload parse_delta_rule_workload(const Json& workload);
std::vector<Json> delta_rule_edge_workloads(const delta_rule::Descriptor& descriptor);

}  // namespace kiln::reference
