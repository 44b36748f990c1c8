#include "ops/top_k/tiles.h"

#include <array>
#include <bit>
#include <cmath>

#include "ops/resources.h"
#include "ops/tile_fields.h"
#include "top_k/params.h"

namespace kiln::top_k {
namespace {

constexpr std::array<TileField<Tiles>, 9> kTileFields = {{
    {"threads", &Tiles::threads, 32, 1024},
    {"row_blocks", &Tiles::row_blocks, 1, kMaxRowBlocks},
    {"vectors", &Tiles::vectors, 1, 8},
    {"sample_period", &Tiles::sample_period, 1, 64},
    {"blocks_per_sm", &Tiles::blocks_per_sm, 1, 32},
    {"staged_vectors", &Tiles::staged_vectors, 0, 8},
    {"held_vectors", &Tiles::held_vectors, 0, 8},
    {"warp_threshold", &Tiles::warp_threshold, 0, 1},
    {"counted_entries", &Tiles::counted_entries, 0, 256},
}};

// The winners in a sample are a Poisson count. One row in 10^5 has more than this.
int sample_rank(const Descriptor& descriptor, const Tiles& tiles) {
  const double mean = 1.0 * descriptor.top_k / tiles.sample_period;
  return std::min(descriptor.top_k, static_cast<int>(std::ceil(mean + 4 * std::sqrt(mean) + 3)));
}

// From which the threshold is found.
int maxima(const Tiles& tiles) { return tiles.warp_threshold != 0 ? 32 : tiles.threads; }

// Five deviations above the candidates to be expected. A thread's maximum hides its other samples,
// which lowers the threshold.
int capacity(const Descriptor& descriptor, const Tiles& tiles) {
  const double rank = sample_rank(descriptor, tiles) + 1;
  const double samples = -maxima(tiles) * std::log1p(-rank / maxima(tiles));
  const double candidates = samples * tiles.sample_period * (1 + 5 / std::sqrt(rank));
  // The list holds the samples first.
  return std::max(round_up(static_cast<int>(candidates), 32), tiles.threads);
}

int shared_bytes(const Descriptor& descriptor, const Tiles& tiles) {
  constexpr int kCandidateBytes = 8;
  const int listing = kFixedScratchBytes + kScratchBytesPerThread * tiles.threads +
                      kCandidateBytes * capacity(descriptor, tiles);
  if (tiles.staged_vectors == 0) return listing;
  const int histograms = 2 * (1 + tiles.row_blocks) * kHistogramBytes;
  return std::max(listing,
                  kFixedStagingBytes + histograms + 16 * tiles.staged_vectors * tiles.threads);
}

// Null if there is none.
const char* flaw_of(const Descriptor& descriptor, const Tiles& tiles, const Target& target) {
  if (!std::has_single_bit(static_cast<unsigned>(tiles.threads)) ||
      !std::has_single_bit(static_cast<unsigned>(tiles.row_blocks))) {
    return "threads and row_blocks must be powers of two";
  }
  if (tiles.row_blocks > 1 && target.arch != "sm_90a") return "row_blocks above 1 needs sm_90a";
  if (tiles.threads * tiles.blocks_per_sm > 1536) return "an SM cannot hold that many threads";
  if (2 * sample_rank(descriptor, tiles) > maxima(tiles)) {
    return "the threads, or with warp_threshold the lanes, are too few for top_k at this "
           "sample_period";
  }
  if (tiles.held_vectors > 0 && (tiles.row_blocks > 1 || tiles.sample_period > 1)) {
    return "held_vectors needs a row_blocks and a sample_period of 1";
  }
  if (tiles.staged_vectors > 0 && tiles.threads < 32 * tiles.row_blocks) {
    return "staged_vectors needs a warp for each of row_blocks";
  }
  if (tiles.counted_entries > 0 && descriptor.top_k > tiles.threads) {
    return "counted_entries needs a thread for each winner";
  }
  if (shared_bytes(descriptor, tiles) > target.shared_bytes_per_block) {
    return "the candidates do not fit in shared memory";
  }
  return nullptr;
}

}  // namespace

Config to_config(const Tiles& tiles) { return config_of<Tiles>(tiles, kTileFields); }

Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target) {
  const auto tiles = tiles_of<Tiles>(config, kTileFields);
  refuse_flaw(flaw_of(descriptor, tiles, target));
  return tiles;
}

KernelSpec kernel_spec(const Descriptor& descriptor, const Tiles& tiles) {
  return {.entry = "top_k",
          .template_path = tiles.row_blocks > 1 ? "top_k/top_k_cluster.cu" : "top_k/top_k.cu",
          .threads = tiles.threads,
          .shared_bytes = shared_bytes(descriptor, tiles),
          .constants = {{"kTopK", descriptor.top_k},
                        {"kHeads", descriptor.heads},
                        {"kPageSize", descriptor.page_size},
                        {"kRowBlocks", tiles.row_blocks},
                        {"kVectors", tiles.vectors},
                        {"kSamplePeriod", tiles.sample_period},
                        {"kSampleRank", sample_rank(descriptor, tiles)},
                        {"kCapacity", capacity(descriptor, tiles)},
                        {"kStagedVectors", tiles.staged_vectors},
                        {"kHeldVectors", tiles.held_vectors},
                        {"kWarpThreshold", tiles.warp_threshold != 0},
                        {"kCountedEntries", tiles.counted_entries},
                        {"kBlocksPerSm", tiles.blocks_per_sm}}};
}

std::vector<Tiles> candidates(const Descriptor& descriptor, int rows, const Target& target) {
  constexpr std::size_t kMostCandidates = 4;
  std::vector<Tiles> options;
  const auto add = [&](Tiles tiles) {
    if (target.arch != "sm_90a") tiles.vectors = std::min(tiles.vectors, 2);  // more would spill
    while (tiles.staged_vectors > 0 &&
           shared_bytes(descriptor, tiles) > target.shared_bytes_per_block) {
      --tiles.staged_vectors;
    }
    if (options.size() < kMostCandidates && flaw_of(descriptor, tiles, target) == nullptr) {
      options.push_back(tiles);
    }
  };
  // A few winners usually come from a short row, which is cheap to read twice.
  if (rows > 256) {
    add({32, 1, 2, 1, 32, 0, 8, 1, 64});
    add({32, 1, 2, 1, 32});
    add({64, 1, 4, 1, 12});
  }
  const int staged = rows > 256 ? 0 : 8;
  add({256, 1, 1, 1, 4, staged, 1, 1, 64});
  if (descriptor.top_k <= 32) add({256, 1, 1, 1, 4, staged, 1, 0, 64});
  add({256, 1, 1, 1, 4});
  // A GPU has room for fewer clusters than its SMs suggest.
  if (rows <= 8) add({1024, 8, 2, 32, 1, 8});
  if (rows <= 24) add({1024, 4, 3, 32, 1, 8});
  if (rows <= 64) add({1024, 2, 3, 32, 1, 8});
  if (rows <= 256) add({1024, 1, 4, 32, 1, 8});
  if (descriptor.top_k <= 1024) add({256, 1, 2, 32, 5});
  add({512, 1, 4, 32, 2});
  add({512, 1, 2, 32, 3});
  return options;
}

}  // namespace kiln::top_k
