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
  int step_blocks = 0;  // on an SM, which caps the step kernel's registers
  int step_splits = 0;  // of its blocks, that share out one value head's rows
  int step_bulk = 0;    // 1: its states come by bulk copies. 0: by cp.async
  int stages = 0;       // chunks that a block of the chunk kernel holds, with a warp for each
  int unroll = 0;       // of a stage's loop over the key channels
  // A second chunk kernel serves batches that would leave SMs idle, unless wide_blocks is 1.
  int wide_blocks = 0;  // for each value head
  int wide_team = 0;    // 1: they form a cluster and share out the chunks. 0: the value channels
  int wide_stages = 0;
};

// The most stages that fit a block which serves `columns` of a value head.
int most_stages(const Descriptor& descriptor, int columns, const Target& target);

inline int state_warps(int columns) { return columns / 16; }

inline bool has_teams(const Target& target) { return target.arch == "sm_90a"; }
inline bool has_bulk_copies(const Target& target) { return target.arch == "sm_90a"; }

Config to_config(const Tiles& tiles);

// Why the tiles cannot serve the descriptor on the target. Empty if they can.
std::string flaw_of(const Descriptor& descriptor, const Tiles& tiles, const Target& target);

// Throws KILN_INVALID_ARGUMENT if the config is not legal.
Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target);

// The last is absent if wide_blocks is 1.
enum KernelIndex : std::uint8_t { kPlan, kStep, kChunk, kWideChunk };

std::vector<KernelSpec> kernel_specs(const Descriptor& descriptor, const Tiles& tiles,
                                     const Target& target);

}  // namespace kiln::delta_rule
