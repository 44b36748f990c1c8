#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ops/delta_rule/descriptor.h"
#include "ops/operation.h"

namespace kiln::delta_rule {

// None changes the order of any sum, so every config gives the same bits.
struct Tiles {
  int step_threads = 0;
  int step_blocks = 0;   // on an SM, which caps the step kernel's registers
  int value_splits = 0;  // blocks of the chunk kernel that share a value head
  int stages = 0;        // chunks that such a block prepares at once, with a warp for each
  int unroll = 0;        // of a stage's loop over the key channels
  int prefetch = 0;      // a stage's next chunk, into L2
};

Config to_config(const Tiles& tiles);

// Why the tiles cannot serve the descriptor on the target. Empty if they can.
std::string flaw_of(const Descriptor& descriptor, const Tiles& tiles, const Target& target);

// Throws KILN_INVALID_ARGUMENT if the config is not legal.
Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target);

enum KernelIndex : std::uint8_t { kPlan, kChunk, kStep };

std::vector<KernelSpec> kernel_specs(const Descriptor& descriptor, const Tiles& tiles);

}  // namespace kiln::delta_rule
