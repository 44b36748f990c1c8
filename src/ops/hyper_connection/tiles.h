#pragma once

#include <vector>

#include "ops/hyper_connection/descriptor.h"
#include "ops/tile_fields.h"

namespace kiln::hyper_connection {

constexpr int kWarpgroupTokens = 64;

// An SM takes two warpgroups at most, in one block or two, since each needs half of its registers.
constexpr int kWarpgroupsPerSm = 2;

// Of Mix: the suffix of its projections' templates. kBulk shares kThin's up projection.
enum Schedule : std::uint8_t { kMma, kWgmma, kThin, kBulk };

struct Tiles {
  int schedule = 0;
  int combine_warps = 0;
  // kMma and kWgmma.
  int split_lanes = 0;  // that add up one stream's splits
  // kMma.
  int up_columns = 0;  // of each stream, in one step
  // kWgmma.
  int warpgroups = 0;
  int down_weight_stages = 0;
  int down_token_stages = 0;
  int up_weight_stages = 0;
  int up_token_stages = 0;
  // kThin and kBulk.
  int down_warps = 0;
  int up_warps = 0;
  // kBulk.
  int block_outputs = 0;      // of the down projection
  int head_start_clocks = 0;  // that the up projection waits before it asks for its weights

  [[nodiscard]] bool thin() const { return schedule == kThin || schedule == kBulk; }

  // Of one block.
  [[nodiscard]] int tokens() const;
};

int down_shared_bytes(const Descriptor& descriptor, const Tiles& tiles);
int up_shared_bytes(const Descriptor& descriptor, const Tiles& tiles);

std::span<const TileField<Tiles>> tile_fields();

// Null if the tiles are legal.
const char* tile_flaw(const Descriptor& descriptor, const Tiles& tiles, const Target& target);

std::vector<Tiles> guess_tiles(const Descriptor& descriptor, residual::TokenBucket bucket,
                               const Target& target);

}  // namespace kiln::hyper_connection
