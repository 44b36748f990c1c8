#pragma once

#include <vector>

#include "ops/operation.h"
#include "ops/sparse_prefill/descriptor.h"

namespace kiln::sparse_prefill {

// A config holds only those of the descriptor's schedule. Only `step_keys` and `wgmma` can change a
// bit of the result.
struct Tiles {
  // Of two phases.
  int wgmma = 0;  // 0: mma.sync, which every GPU has
  int warpgroups = 0;
  int blocks_per_sm = 0;
  int item_choices = 0;     // the most that a block of threads takes at a time
  int parts_in_flight = 0;  // partial rows that the merge loads together

  int step_keys = 0;  // of the sweep
};

// Of two phases. A sweep is one kernel.
enum KernelIndex : std::uint8_t { kInvert, kAttend, kMerge };

Config to_config(const Descriptor& descriptor, const Tiles& tiles);

// Throws KILN_INVALID_ARGUMENT if the config is not legal.
Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target);

// In the order of KernelIndex.
std::vector<KernelSpec> kernel_specs(const Descriptor& descriptor, const Tiles& tiles);

// Best guess first.
std::vector<Tiles> candidates(const Descriptor& descriptor, const Target& target);

}  // namespace kiln::sparse_prefill
