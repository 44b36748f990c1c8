#pragma once

#include <vector>

#include "ops/operation.h"
#include "ops/top_k/descriptor.h"

namespace kiln::top_k {

constexpr int kMaxRowBlocks = 8;

// None of them changes the result.
struct Tiles {
  int threads = 0;
  int row_blocks = 0;     // that read one row, as a cluster
  int vectors = 0;        // 16-byte loads that a thread issues together
  int sample_period = 0;  // the threshold is estimated from one column in this many
  int blocks_per_sm = 0;  // that the registers must leave room for

  // For few rows. A row of up to this many 16-byte loads a thread stays in shared memory; 0: none.
  int staged_vectors = 0;

  // For a few winners. 0 turns each off.
  int held_vectors = 0;     // a row of up to this many loads a thread stays in registers
  int warp_threshold = 0;   // the threshold comes from 32 maxima, by reductions alone
  int counted_entries = 0;  // a list of up to this many is ranked by comparing all pairs
};

Config to_config(const Tiles& tiles);

// Throws KILN_INVALID_ARGUMENT if the config is not legal.
Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target);

KernelSpec kernel_spec(const Descriptor& descriptor, const Tiles& tiles);

// For about this many rows, best guess first.
std::vector<Tiles> candidates(const Descriptor& descriptor, int rows, const Target& target);

}  // namespace kiln::top_k
