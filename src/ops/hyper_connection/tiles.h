#pragma once

#include <vector>

#include "ops/hyper_connection/descriptor.h"

namespace kiln::hyper_connection {

constexpr int kWarpgroupTokens = 64;

// An SM takes two warpgroups at most, in one block or two, since each needs half of its registers.
constexpr int kWarpgroupsPerSm = 2;

struct Tiles {
  int wgmma = 0;  // 0: mma.sync
  int warpgroups = 0;
  int down_blocks_per_sm = 0;  // how finely few tokens' streams are split
  int down_stages = 0;
  int prefetch_steps = 0;  // of the streams, into L2; 0: none
  int hand_over = 0;
  int split_lanes = 0;  // that add up one stream's splits
  int up_columns = 0;   // of each stream, in one step
  int up_stages = 0;
  int combine_warps = 0;

  [[nodiscard]] int tokens() const { return warpgroups * kWarpgroupTokens; }
};

int down_shared_bytes(const Descriptor& descriptor, const Tiles& tiles);
int up_shared_bytes(const Descriptor& descriptor, const Tiles& tiles);

Config to_config(const Tiles& tiles);

// Throws KILN_INVALID_ARGUMENT if the config is not legal.
Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target);

std::vector<Tiles> guess_tiles(const Descriptor& descriptor, residual::TokenBucket bucket,
                               const Target& target);

}  // namespace kiln::hyper_connection
