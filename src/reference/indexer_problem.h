#pragma once

#include "ops/indexer/descriptor.h"
#include "reference/attention_workload.h"
#include "reference/problem.h"

namespace kiln::reference {

// A row's "batch", and its "options", which are named as the members below and as `int64_table`,
// `padded_tokens` and `spare_kv` of the batch.
struct IndexerWorkload {
  AttentionWorkload batch;

  bool weights = false;   // unless the descriptor forbids them; by default there are some
  bool strided = false;   // every tensor has gaps, and the weights are head-major
  bool nan_keys = false;  // some keys that are seen are NaN, or have such a scale
  int columns = 0;        // of the scores; 0: enough

  [[nodiscard]] Limits limits() const { return batch.limits(); }
};

IndexerWorkload parse_indexer_workload(const Json& workload);

std::vector<Json> indexer_edge_workloads();

std::vector<KernelSpec> indexer_kernels(const indexer::Descriptor& descriptor);

// Of a workload of over 2^33 multiplications, every row is checked, but only at some columns.
std::unique_ptr<Problem> make_indexer_problem(const indexer::Descriptor& descriptor,
                                              const IndexerWorkload& workload,
                                              const KernelLoader& load);

}  // namespace kiln::reference
