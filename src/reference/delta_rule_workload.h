#pragma once

#include <string>
#include <vector>

#include "ops/delta_rule/descriptor.h"
#include "ops/operation.h"

namespace kiln::reference {

// A "batch" of {"count", "q"} entries, and its "options".
struct DeltaRuleWorkload {
  std::vector<int> lengths;
  // "normal"; "strongest", "weak" or "none" everywhere; or "erratic", which jumps between extremes.
  std::string decays;
  std::string betas;        // "normal", "full" or "faint"
  bool alike_keys = false;  // all nearly parallel
  std::string states;       // which requests have one: "all", "some" or "none"
  bool strided = false;     // gaps between heads, tokens and slots, as in slices of wider tensors
  bool padding = false;     // every third request has a slot outside the pool
  bool implicit = false;    // no q_starts or state_slots; every request must have one token
  int padded_tokens = 0;    // rows of no request, after the last
  int drafts = 0;           // of each request, at most
  int max_q_len = 0;        // -1: the true one
  float scale = 0;

  [[nodiscard]] Limits limits() const;
};

DeltaRuleWorkload parse_delta_rule_workload(const Json& workload);
std::vector<Json> delta_rule_edge_workloads(const delta_rule::Descriptor& descriptor);

}  // namespace kiln::reference
