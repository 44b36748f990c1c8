#include "ops/mhc/tiles.h"

#include <array>
#include <bit>

#include "ops/resources.h"

namespace kiln::mhc {
namespace {

// The weights take 96 registers a thread.
constexpr int kWarpsPerSm = 8;

constexpr std::array<TileField<Tiles>, 9> kTileFields = {{
    {"slice_warps", &Tiles::slice_warps, kLeastSliceWarps, 12},
    {"stages", &Tiles::stages, 2, 8},
    {"blocks_per_sm", &Tiles::blocks_per_sm, 1, 6},
    {"evict_early", &Tiles::evict_early, 0, 3},
    {"norm_steps", &Tiles::norm_steps, 0, 32},
    {"norm_lag", &Tiles::norm_lag, 1, 8},
    {"patience", &Tiles::patience, 0, 256},
    {"lane_chunks", &Tiles::lane_chunks, 1, 8},
    {"token_lanes", &Tiles::token_lanes, 8, 32},
}};

bool fits(const Tiles& tiles, const Target& target) {
  return tiles.layout().bytes() <= shared_bytes_for_each(tiles.blocks_per_sm, target);
}

}  // namespace

std::span<const TileField<Tiles>> tile_fields() { return kTileFields; }

const char* tile_flaw(const Descriptor& descriptor, const Tiles& tiles, const Target& target) {
  if (tiles.norm_steps > 0 && !descriptor.single_pass) return "norm_steps needs single_pass";
  if (!std::has_single_bit(static_cast<unsigned>(tiles.token_lanes))) {
    return "token_lanes must be 8, 16 or 32";
  }
  return fits(tiles, target) ? nullptr : "its stages exceed the shared memory";
}

std::vector<Tiles> guess_tiles(const Descriptor& descriptor, residual::TokenBucket bucket,
                               const Target& target) {
  const bool many = bucket == residual::kManyTokens;
  const bool normalizes = many && descriptor.single_pass && target.arch == "sm_90a";
  const auto guess = [&](int slice_warps, int stages, int row_threads) {
    Tiles tiles{.slice_warps = slice_warps,
                .stages = stages,
                .blocks_per_sm = kWarpsPerSm / slice_warps,
                .evict_early = normalizes ? 3 : int{many},
                .norm_steps = normalizes ? 2 * slice_warps : 0,
                .norm_lag = 2,
                .patience = 64,
                .lane_chunks = residual::lane_chunks_for_row(descriptor.hidden, row_threads),
                .token_lanes = many ? 8 : 32};
    while (!fits(tiles, target)) --tiles.stages;
    return tiles;
  };
  if (bucket == residual::kTokens16) return {guess(2, 2, 512), guess(4, 2, 512)};
  if (bucket == residual::kTokens256) return {guess(4, 3, 512), guess(8, 3, 512)};
  Tiles evicting = guess(8, 4, 256);
  evicting.evict_early ^= 2;
  return {guess(8, 4, 256), evicting, guess(7, 4, 256), guess(4, 4, 256)};
}

}  // namespace kiln::mhc
