#include "ops/hyper_connection/tiles.h"

#include <algorithm>
#include <array>
#include <bit>

#include "driver/context.h"
#include "hyper_connection/params.h"
#include "ops/resources.h"

namespace kiln::hyper_connection {
namespace {

constexpr int kPanelRowBytes = kStepColumns * kElementBytes;
// At most, of static shared memory: in either thin projection, and in the best guess's
// down_bulk.cu.
constexpr int kThinStaticBytes = 14 << 10;
constexpr int kBulkStaticBytes = 6 << 10;
constexpr int kMostHeadStart = 10000;
constexpr int kStageBarrierBytes = 16;

// The up projection's ring must hold one warpgroup's whole turn, which is five panels at most.
constexpr std::array<TileField<Tiles>, 13> kTileFields = {{
    {"schedule", &Tiles::schedule, kMma, kBulk},
    {"combine_warps", &Tiles::combine_warps, 1, 16},
    {"split_lanes", &Tiles::split_lanes, 1, 8},
    {"up_columns", &Tiles::up_columns, 16, 32},
    {"warpgroups", &Tiles::warpgroups, 1, kWarpgroupsPerSm},
    {"down_weight_stages", &Tiles::down_weight_stages, 2, 4},
    {"down_token_stages", &Tiles::down_token_stages, 2, 8},
    {"up_weight_stages", &Tiles::up_weight_stages, 5, 12},
    {"up_token_stages", &Tiles::up_token_stages, 2, 4},
    {"down_warps", &Tiles::down_warps, 8, 16},
    {"up_warps", &Tiles::up_warps, 4, 16},
    {"block_outputs", &Tiles::block_outputs, 1, kThinOutputs},
    {"head_start_clocks", &Tiles::head_start_clocks, 0, kMostHeadStart},
}};

// As templates/hyper_connection/rings.cuh lays them out.
int ring_bytes(const Tiles& tiles, int weight_stages, int weight_rows, int token_stages) {
  return (weight_stages * weight_rows + token_stages * 2 * tiles.tokens()) * kPanelRowBytes +
         token_stages * kStageNormBytes + (weight_stages + token_stages) * kStageBarrierBytes;
}

// One block of each projection on every SM.
Tiles bulk_from(Tiles tiles, const Descriptor& descriptor, const Target& target) {
  constexpr int kDramBytesPerClock = 1400;
  constexpr int kLaunchClocks = 1700;  // between the starts of the two
  const int sm_count = usual_sm_count(target);
  const int stream_blocks = std::max(sm_count / kStreams, 1);
  const int weight_bytes = kStreams * descriptor.hidden * descriptor.rank * kElementBytes;
  tiles.schedule = kBulk;
  tiles.down_warps = 8;
  tiles.up_warps = std::clamp(ceil_div(descriptor.hidden, 4 * sm_count), 4, 16);
  tiles.block_outputs =
      std::min(ceil_div(descriptor.rank + kExtraOutputs, stream_blocks), kThinOutputs);
  tiles.head_start_clocks =
      std::clamp(weight_bytes / kDramBytesPerClock - kLaunchClocks, 0, kMostHeadStart);
  return tiles;
}

}  // namespace

int Tiles::tokens() const {
  if (thin()) return kThinTokens;
  return (schedule == kWgmma ? warpgroups : 1) * kWarpgroupTokens;
}

int down_shared_bytes(const Descriptor& descriptor, const Tiles& tiles) {
  const int outputs = descriptor.rank + kExtraOutputs;
  if (tiles.schedule == kBulk) {
    return (tiles.block_outputs + 1 + 2 * kGroupTokens) * row_pitch(descriptor.hidden);
  }
  if (tiles.schedule == kWgmma) {
    return ring_bytes(tiles, tiles.down_weight_stages, outputs, tiles.down_token_stages);
  }
  return tiles.schedule == kMma ? 2 * (outputs + tiles.tokens()) * kPanelRowBytes : 0;
}

int up_shared_bytes(const Descriptor& descriptor, const Tiles& tiles) {
  if (tiles.schedule == kBulk) return tiles.up_warps * 4 * kStreams * row_pitch(descriptor.rank);
  if (tiles.schedule == kWgmma) {
    return ring_bytes(tiles, tiles.up_weight_stages, 2 * kStepColumns, tiles.up_token_stages);
  }
  return tiles.schedule == kMma ? 2 * kStreams * tiles.up_columns * descriptor.rank * kElementBytes
                                : 0;
}

std::span<const TileField<Tiles>> tile_fields() { return kTileFields; }

const char* tile_flaw(const Descriptor& descriptor, const Tiles& tiles, const Target& target) {
  if (tiles.schedule == kWgmma && target.arch != "sm_90a") return "wgmma needs sm_90a";
  if (tiles.schedule == kBulk && target.arch != "sm_90a") return "bulk copies need sm_90a";
  if (!std::has_single_bit(static_cast<unsigned>(tiles.split_lanes)) ||
      tiles.up_columns % 16 != 0) {
    return "split_lanes and up_columns must be powers of two";
  }
  if (std::max(down_shared_bytes(descriptor, tiles), up_shared_bytes(descriptor, tiles)) >
      target.shared_bytes_per_block - (tiles.thin() ? kThinStaticBytes : 0)) {
    return "its stages exceed the shared memory";
  }
  // The down projection's partials leave through its stages.
  if (tiles.schedule == kWgmma && tiles.tokens() * (descriptor.rank + kExtraOutputs) * 4 >
                                      down_shared_bytes(descriptor, tiles)) {
    return "the down projection has too few stages";
  }
  return nullptr;
}

std::vector<Tiles> guess_tiles(const Descriptor& descriptor, residual::TokenBucket bucket,
                               const Target& target) {
  const bool many = bucket == residual::kManyTokens;
  // This one fits every target.
  const Tiles portable{.schedule = kMma,
                       .combine_warps = many ? 8 : 2,
                       .split_lanes = many ? 1 : 4,
                       .up_columns = 16,
                       .warpgroups = many ? 2 : 1,
                       .down_weight_stages = 3,
                       .down_token_stages = 3,
                       .up_weight_stages = many ? 10 : 8,
                       .up_token_stages = many ? 2 : 3,
                       .down_warps = 16,
                       .up_warps = 8,
                       .block_outputs = kThinOutputs};
  Tiles hopper = portable;
  hopper.schedule = kWgmma;
  if (bucket != residual::kTokens16) return {hopper, portable};
  Tiles thin = portable;
  thin.schedule = kThin;
  const Tiles bulk = bulk_from(thin, descriptor, target);
  const int together = down_shared_bytes(descriptor, bulk) + up_shared_bytes(descriptor, bulk);
  if (together + kThinStaticBytes + kBulkStaticBytes > target.shared_bytes_per_block) return {thin};
  return {bulk, thin};
}

}  // namespace kiln::hyper_connection
