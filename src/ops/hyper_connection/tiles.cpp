#include "ops/hyper_connection/tiles.h"

#include <array>
#include <bit>

#include "hyper_connection/params.h"
#include "ops/resources.h"
#include "ops/tile_fields.h"

namespace kiln::hyper_connection {
namespace {

constexpr std::array<TileField<Tiles>, 10> kTileFields = {{
    {"wgmma", &Tiles::wgmma, 0, 1},
    {"warpgroups", &Tiles::warpgroups, 1, kWarpgroupsPerSm},
    {"down_blocks_per_sm", &Tiles::down_blocks_per_sm, 1, kWarpgroupsPerSm},
    {"down_stages", &Tiles::down_stages, 2, 4},
    {"prefetch_steps", &Tiles::prefetch_steps, 0, 8},
    {"hand_over", &Tiles::hand_over, 0, 2},
    {"split_lanes", &Tiles::split_lanes, 1, 8},
    {"up_columns", &Tiles::up_columns, 16, 32},
    {"up_stages", &Tiles::up_stages, 2, 5},
    {"combine_warps", &Tiles::combine_warps, 1, 16},
}};

// Null if the tiles are legal.
const char* flaw_of(const Descriptor& descriptor, const Tiles& tiles, const Target& target) {
  if (tiles.wgmma == 1 && target.arch != "sm_90a") return "wgmma needs sm_90a";
  if (tiles.wgmma == 0 && tiles.warpgroups > 1) return "without wgmma, warpgroups must be 1";
  if (tiles.warpgroups * tiles.down_blocks_per_sm > kWarpgroupsPerSm) {
    return "warpgroups * down_blocks_per_sm must be at most 2";
  }
  if (!std::has_single_bit(static_cast<unsigned>(tiles.split_lanes)) ||
      tiles.up_columns % 16 != 0) {
    return "split_lanes and up_columns must be powers of two";
  }
  if (std::max(down_shared_bytes(descriptor, tiles), up_shared_bytes(descriptor, tiles)) >
      target.shared_bytes_per_block) {
    return "its stages exceed the shared memory";
  }
  return nullptr;
}

}  // namespace

int down_shared_bytes(const Descriptor& descriptor, const Tiles& tiles) {
  const int rows = tiles.down_stages * (descriptor.rank + kExtraOutputs) + 2 * tiles.tokens();
  return rows * kStepColumns * kElementBytes;
}

int up_shared_bytes(const Descriptor& descriptor, const Tiles& tiles) {
  return tiles.up_stages * kStreams * tiles.up_columns * descriptor.rank * kElementBytes;
}

Config to_config(const Tiles& tiles) {
  Config config;
  write_tiles<Tiles>(tiles, kTileFields, "", config);
  return config;
}

Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target) {
  const auto tiles = read_tiles<Tiles>(config, kTileFields, "");
  refuse_unknown_fields(config, to_config(tiles));
  if (const char* flaw = flaw_of(descriptor, tiles, target)) {
    fail(KILN_INVALID_ARGUMENT, "the config is illegal: {}", flaw);
  }
  return tiles;
}

std::vector<Tiles> guess_tiles(const Descriptor& descriptor, residual::TokenBucket bucket,
                               const Target& target) {
  const bool many = bucket == residual::kManyTokens;
  // This one fits every target.
  const Tiles narrow{.wgmma = target.arch == "sm_90a" ? 1 : 0,
                     .warpgroups = 1,
                     .down_blocks_per_sm = many ? 2 : 1,
                     .down_stages = 2,
                     .prefetch_steps = many ? 2 : 1,
                     .split_lanes = many ? 1 : (bucket == residual::kTokens16 ? 8 : 4),
                     .up_columns = 16,
                     .up_stages = 2,
                     .combine_warps = many ? 8 : 2};
  Tiles deep = narrow;
  deep.down_stages = 3;
  if (many) {
    deep.warpgroups = 2;
    deep.down_blocks_per_sm = 1;
    deep.up_columns = 32;
  }
  Tiles portable = narrow;
  portable.wgmma = 0;
  std::vector<Tiles> guesses = {deep, narrow, portable};
  std::erase_if(guesses,
                [&](const Tiles& tiles) { return flaw_of(descriptor, tiles, target) != nullptr; });
  return guesses;
}

}  // namespace kiln::hyper_connection
