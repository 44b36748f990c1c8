#include "reference/ngram_hash.h"

#include <ranges>

namespace kiln::reference {

std::vector<std::int64_t> NgramHash::indices(std::span<const std::int64_t> ids) const {
  std::vector<std::uint64_t> latest;  // newest first
  for (const std::int64_t id : ids | std::views::reverse | std::views::take(multipliers.size())) {
    if (id < 0 || (stop_at_pad && id == pad_token && !latest.empty())) break;
    latest.push_back(id);
  }
  latest.resize(multipliers.size(), pad_token);

  const std::size_t run = head_sizes.size() / (multipliers.size() - 1);
  std::vector<std::int64_t> found;
  std::uint64_t hash = latest[0] * multipliers[0];
  for (std::size_t back = 1; back < latest.size(); ++back) {
    hash ^= latest[back] * multipliers[back];
    for (std::size_t head = found.size(); head < back * run; ++head) {
      const std::int64_t size = head_sizes[head];
      found.push_back(size > 0 ? head_offsets[head] + static_cast<std::int64_t>(hash % size) : -1);
    }
  }
  return found;
}

}  // namespace kiln::reference
