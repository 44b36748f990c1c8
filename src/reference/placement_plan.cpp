#include "reference/placement_plan.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <span>
#include <utility>

namespace kiln::reference {
namespace {

using Table = std::vector<std::vector<int>>;

int sum_of(std::span<const int> values) { return std::accumulate(values.begin(), values.end(), 0); }

int first_largest(std::span<const int> values) {
  return static_cast<int>(std::ranges::max_element(values) - values.begin());
}

// [giver][receiver]
Table quotas_of(const Table& allocation) {
  const int ranks = static_cast<int>(allocation.size());
  std::vector<int> surplus(ranks);
  std::ranges::transform(allocation, surplus.begin(), sum_of);
  const int pairs = sum_of(surplus);
  for (int rank = 0; rank < ranks; ++rank) surplus[rank] -= (pairs + ranks - 1 - rank) / ranks;

  Table quotas(ranks, std::vector<int>(ranks));
  for (int giver = 0; surplus[giver = first_largest(surplus)] > 0;) {
    const auto receiver = std::ranges::min_element(surplus);
    quotas[giver][receiver - surplus.begin()] = -*receiver;
    surplus[giver] += std::exchange(*receiver, 0);
  }
  return quotas;
}

// [rank][expert]: the pairs that each rank computes.
Table allocate_pairs(const Table& counts) {
  const int ranks = static_cast<int>(counts.size());
  const int experts = static_cast<int>(counts[0].size());
  const int home_experts = experts / ranks;
  Table allocation(ranks, std::vector<int>(experts));
  for (const std::vector<int>& row : counts) {
    for (int expert = 0; expert < experts; ++expert) {
      allocation[expert / home_experts][expert] += std::max(row[expert], 0);
    }
  }
  Table quotas = quotas_of(allocation);
  for (int giver = 0; giver < ranks; ++giver) {
    const int first = giver * home_experts;
    std::vector<int>& open = quotas[giver];
    while (sum_of(open) > 0) {
      const int receiver = first_largest(open);
      const int expert =
          first + first_largest({&allocation[giver][first], counts[0].size() / ranks});
      const int moved = std::min(open[receiver], allocation[giver][expert]);
      open[receiver] -= moved;
      allocation[giver][expert] -= moved;
      allocation[receiver][expert] += moved;
    }
  }
  return allocation;
}

// One rank's.
struct Buffer {
  std::vector<int> copied;    // by slot
  std::vector<int> group_of;  // by expert
  std::vector<int> counts;    // by group, as the next
  std::vector<int> starts;
};

Buffer lay_out(const std::vector<int>& pairs, int rank, const PlacementInputs& inputs) {
  const int experts = static_cast<int>(pairs.size());
  const int home_experts = experts / static_cast<int>(inputs.counts.size());
  Buffer buffer{.copied = std::vector<int>(inputs.slots, -1),
                .counts = std::vector<int>(experts + inputs.slots),
                .starts = {0}};
  std::vector<std::pair<int, int>> foreign;
  for (int expert = 0; expert < experts; ++expert) {
    buffer.group_of.push_back(expert);
    if (pairs[expert] > 0 && expert / home_experts != rank) {
      foreign.emplace_back(pairs[expert], expert);
    }
  }
  std::ranges::sort(foreign, std::greater());
  for (int slot = 0; slot < inputs.slots && slot < std::ssize(foreign); ++slot) {
    buffer.copied[slot] = foreign[slot].second;
    buffer.group_of[foreign[slot].second] = experts + slot;
  }
  for (int expert = 0; expert < experts; ++expert) {
    buffer.counts[buffer.group_of[expert]] = pairs[expert];
  }
  for (const int count : buffer.counts) {
    const int runs = (count + inputs.row_multiple - 1) / inputs.row_multiple;
    buffer.starts.push_back(buffer.starts.back() + runs * inputs.row_multiple);
  }
  return buffer;
}

}  // namespace

PlacementOutputs plan_placement(const PlacementInputs& inputs) {
  const Table allocation = allocate_pairs(inputs.counts);
  PlacementOutputs outputs;
  std::vector<Buffer> buffers;
  for (int rank = 0; rank < std::ssize(allocation); ++rank) {
    const Buffer& buffer = buffers.emplace_back(lay_out(allocation[rank], rank, inputs));
    outputs.copied_experts.insert(outputs.copied_experts.end(), buffer.copied.begin(),
                                  buffer.copied.end());
  }
  outputs.row_starts = buffers[inputs.rank].starts;
  outputs.row_counts = buffers[inputs.rank].counts;

  const std::vector<int>& own = inputs.counts[inputs.rank];
  std::vector<int> seen(own.size());
  for (const std::int64_t expert : inputs.expert_ids) {
    if (expert < 0 || expert >= std::ssize(own) || seen[expert] >= own[expert]) {
      outputs.dest_ranks.push_back(-1);
      outputs.dest_rows.push_back(-1);
      continue;
    }
    int number = seen[expert]++;
    for (int rank = 0; rank < inputs.rank; ++rank)
      number += std::max(inputs.counts[rank][expert], 0);
    int worker = 0;
    while (number >= allocation[worker][expert]) number -= allocation[worker++][expert];
    outputs.dest_ranks.push_back(worker);
    outputs.dest_rows.push_back(buffers[worker].starts[buffers[worker].group_of[expert]] + number);
  }
  return outputs;
}

}  // namespace kiln::reference
