#include "ops/placement/tiles.h"

#include <array>

#include "ops/resources.h"
#include "ops/tile_fields.h"
#include "placement/params.h"

namespace kiln::placement {
namespace {

constexpr std::array<TileField<Tiles>, 4> kTileFields = {{
    {"threads", &Tiles::threads, kLeastThreads, 1024},
    {"thread_pairs", &Tiles::thread_pairs, 1, 8},
    {"sum_apart", &Tiles::sum_apart, 0, 1},
    {"thread_layout", &Tiles::thread_layout, 0, 1},
}};

int warp_count_bytes(const Descriptor& descriptor, int threads) {
  return threads / 32 * count_columns(descriptor) * 2;
}

bool fits(const Descriptor& descriptor, int threads, const Target& target) {
  return kPlanBytes + warp_count_bytes(descriptor, threads) <= target.shared_bytes_per_block;
}

}  // namespace

int count_columns(const Descriptor& descriptor) { return round_up(descriptor.experts + 1, 8); }

Config to_config(const Tiles& tiles) { return config_of<Tiles>(tiles, kTileFields); }

Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target) {
  const auto tiles = tiles_of<Tiles>(config, kTileFields);
  if (tiles.threads % 32 != 0 || !fits(descriptor, tiles.threads, target)) {
    fail(KILN_INVALID_ARGUMENT,
         "the config is illegal: threads must be whole warps, whose counts fit in shared memory");
  }
  return tiles;
}

std::vector<KernelSpec> kernel_specs(const Descriptor& descriptor, const Tiles& tiles) {
  std::vector<Constant> constants = {{"kExperts", descriptor.experts},
                                     {"kRanks", descriptor.ranks},
                                     {"kTopK", descriptor.top_k},
                                     {"kCountColumns", count_columns(descriptor)},
                                     {"kThreadPairs", tiles.thread_pairs}};
  const KernelSpec count{.entry = "placement_count",
                         .template_path = "placement/count.cu",
                         .threads = tiles.threads,
                         .constants = constants};
  constants.insert(constants.end(), {{"kSumApart", tiles.sum_apart != 0},
                                     {"kThreadLayout", tiles.thread_layout != 0}});
  return {count,
          {.entry = "placement_place",
           .template_path = "placement/place.cu",
           .threads = tiles.threads,
           .shared_bytes = warp_count_bytes(descriptor, tiles.threads),
           .constants = constants}};
}

std::vector<Tiles> candidates(const Descriptor& descriptor, int pairs, const Target& target) {
  const int threads = fits(descriptor, 1024, target) ? 1024 : 512;
  const int apart = descriptor.ranks > 16 ? 1 : 0;
  const int thread_pairs = pairs <= 32 * threads ? 1 : 2;
  const int thread_layout = descriptor.home_experts() <= 16 ? 1 : 0;
  return {{threads, thread_pairs, apart, thread_layout},
          {threads, thread_pairs, 1 - apart, thread_layout},
          {threads, thread_pairs == 1 ? 2 : 1, apart, thread_layout},
          {threads / 2, 2 * thread_pairs, apart, thread_layout}};
}

}  // namespace kiln::placement
