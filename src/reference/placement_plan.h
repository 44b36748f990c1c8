// The definition of a placement, as plain loops over a dense table on the host.
#pragma once

#include <cstdint>
#include <vector>

namespace kiln::reference {

struct PlacementInputs {
  std::vector<std::vector<int>> counts;  // [rank][expert]
  std::vector<std::int64_t> expert_ids;  // of `rank`, in order
  int rank = 0;
  int slots = 0;
  int row_multiple = 1;
};

// Compact, and named as in kiln_placement_args.
struct PlacementOutputs {
  std::vector<int> dest_ranks;
  std::vector<int> dest_rows;
  std::vector<int> row_starts;
  std::vector<int> row_counts;
  std::vector<int> copied_experts;
};

PlacementOutputs plan_placement(const PlacementInputs& inputs);

}  // namespace kiln::reference
