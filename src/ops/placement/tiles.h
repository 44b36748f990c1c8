#pragma once

#include <vector>

#include "ops/operation.h"
#include "ops/placement/descriptor.h"

namespace kiln::placement {

constexpr int kLeastThreads = 256;

// None of them changes the result.
struct Tiles {
  int threads = 0;
  int thread_pairs = 0;
  int sum_apart = 0;      // 1: the counting kernel sums `counts` over the ranks. 0: each block does
  int thread_layout = 0;  // 1: a thread lays out each group of the buffers. 0: a warp each buffer

  [[nodiscard]] int pairs() const { return threads * thread_pairs; }
};

// Of a tile's counts: the experts, one for ids that are none, and padding to 16 bytes.
int count_columns(const Descriptor& descriptor);

Config to_config(const Tiles& tiles);

// Throws KILN_INVALID_ARGUMENT if the config is not legal.
Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target);

// The counting kernel, then the planning one.
std::vector<KernelSpec> kernel_specs(const Descriptor& descriptor, const Tiles& tiles);

// For about this many pairs, best guess first.
std::vector<Tiles> candidates(const Descriptor& descriptor, int pairs, const Target& target);

}  // namespace kiln::placement
