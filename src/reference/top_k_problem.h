#pragma once

#include "ops/top_k/descriptor.h"
#include "reference/problem.h"
#include "reference/top_k.cuh"

namespace kiln::reference {

// A row's "tokens", and its "options", which are named as the members below.
struct TopKWorkload {
  int tokens = 0;

  int columns = 0;  // -1, the default: 64 for each that is listed
  // "normal", "ties", "equal", "rising", "bursts", "special" or "masked".
  ScoreKind scores = ScoreKind::kNormal;
  bool ragged = false;   // there are `lens`, some of them out of range, and tokens of no request
  bool strided = false;  // rows have gaps, and the block table is int64

  [[nodiscard]] Limits limits() const { return {.max_tokens = tokens}; }
};

TopKWorkload parse_top_k_workload(const Json& workload);

std::vector<Json> top_k_edge_workloads(const top_k::Descriptor& descriptor);

std::vector<KernelSpec> top_k_kernels();

// Only the very indices of its reference pass.
std::unique_ptr<Problem> make_top_k_problem(const top_k::Descriptor& descriptor,
                                            const TopKWorkload& workload, const KernelLoader& load);

}  // namespace kiln::reference
