// The argument of both kernels. Shared by host and device.
#pragma once

#include "common/integer_matrix.h"

namespace kiln::placement {

// The most static shared memory that the planning kernel has.
constexpr int kPlanBytes = 48 * 1024;

// Of one block of the counting kernel that sums `counts` over the ranks.
constexpr int kSummedExperts = 32;

struct ExpertSums {
  int all;      // the expert's pairs
  int earlier;  // of those, the ones on ranks before this one
};

struct Params {
  IntegerMatrix expert_ids;
  const int* counts;
  long long counts_stride;
  IntegerMatrix dest_ranks;
  IntegerMatrix dest_rows;
  IntegerMatrix copied_experts;
  int* row_starts;
  int* row_counts;  // may be null

  // From the counting kernel to the planning one.
  ExpertSums* sums;             // [experts]
  unsigned short* tile_counts;  // [tiles - 1, kCountColumns]

  int pairs;
  int tiles;  // at least 1
  int rank;
  int slots;
  int row_multiple;
};

}  // namespace kiln::placement
