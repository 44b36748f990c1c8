#pragma once

#include <vector>

#include "ops/indexer/descriptor.h"
#include "ops/operation.h"

namespace kiln::indexer {

struct Tiles {
  int wgmma = 0;       // 0: mma.sync, which every GPU has
  int consumers = 0;   // warpgroups that share a block's keys
  int query_rows = 0;  // (token, head) pairs of each consumer
  int step_keys = 0;
  int stages = 0;
  int blocks_per_sm = 0;
  int take_turns = 0;      // at the tensor cores
  int read_once = 0;       // L2 keeps the scores rather than the keys
  int planned_tokens = 0;  // up to this many, each block plans for itself, which saves a launch
};

Config to_config(const Tiles& tiles);

// Throws KILN_INVALID_ARGUMENT if the config is not legal.
Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target);

// The plan kernel, then the scoring kernel.
std::vector<KernelSpec> kernel_specs(const Descriptor& descriptor, const Tiles& tiles);

// For requests of about this many queries, best guess first.
std::vector<Tiles> candidates(const Descriptor& descriptor, int q_len, const Target& target);

}  // namespace kiln::indexer
