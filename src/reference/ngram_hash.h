// The definition of row_gather's hash, on the host.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace kiln::reference {

// Named as in kiln_row_gather_args.
struct NgramHash {
  std::vector<std::int64_t> multipliers;
  std::vector<std::int64_t> head_sizes;
  std::vector<std::int64_t> head_offsets;
  int pad_token = 0;
  bool stop_at_pad = false;

  // Each head's index for the last of `ids`, which are all that its request has had. -1 for none.
  [[nodiscard]] std::vector<std::int64_t> indices(std::span<const std::int64_t> ids) const;
};

}  // namespace kiln::reference
