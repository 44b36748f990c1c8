#include "ops/mamba/tiles.h"

#include <array>
#include <bit>

#include "ops/resources.h"
#include "ops/tile_fields.h"

namespace kiln::mamba {
namespace {

constexpr std::array<TileField<StepTiles>, 3> kStepFields = {{
    {"warps", &StepTiles::warps, 4, 16},
    {"rows", &StepTiles::rows, 2, 16},
    {"vectors", &StepTiles::vectors, 1, 8},
}};

constexpr std::array<TileField<ScanTiles>, 5> kScanFields = {{
    {"block_channels", &ScanTiles::block_channels, 32, 256},
    {"lane_states", &ScanTiles::lane_states, 2, 16},
    {"lane_channels", &ScanTiles::lane_channels, 1, 4},
    {"tile_tokens", &ScanTiles::tile_tokens, 8, 128},
    {"burst_tokens", &ScanTiles::burst_tokens, 2, 32},
}};

constexpr std::array<TileField<ChunkTiles>, 5> kChunkFields = {{
    {"tokens", &ChunkTiles::tokens, 16, 64},
    {"block_dims", &ChunkTiles::block_dims, 16, 128},
    {"stages", &ChunkTiles::stages, 3, 7},
    {"mover_warps", &ChunkTiles::mover_warps, 1, 4},
    {"wgmma", &ChunkTiles::wgmma, 0, 1},
}};

bool are_powers_of_two(std::initializer_list<int> values) {
  return std::ranges::all_of(values,
                             [](int value) { return std::has_single_bit<unsigned>(value); });
}

const char* broken_scan_rule(const Descriptor& descriptor, const Tiles& all) {
  const ScanTiles& tiles = all.scan;
  if (!are_powers_of_two({tiles.block_channels, tiles.lane_states, tiles.lane_channels,
                          tiles.tile_tokens, tiles.burst_tokens})) {
    return "the scan's sizes must be powers of two";
  }
  if (descriptor.channels() % tiles.block_channels != 0) {
    return "scan_block_channels must divide the channels";
  }
  if (tiles.burst_tokens > tiles.tile_tokens) return "a burst must fit in a tile";
  const int threads = scan_threads(descriptor, all, Pass::kOutput);
  const int quads_across = tiles.block_channels / 4;
  if (threads < std::max(32, quads_across) || threads > 512) {
    return "a block must have 32 to 512 threads, and one for each four channels";
  }
  if (tiles.tile_tokens * quads_across < threads) return "each thread must stage four channels";
  return nullptr;
}

const char* broken_chunk_rule(const Descriptor& descriptor, const ChunkTiles& tiles,
                              const Target& target) {
  if (!are_powers_of_two({tiles.tokens})) return "chunk_tokens must be 16, 32 or 64";
  if (tiles.block_dims % 16 != 0 || descriptor.head_dim % tiles.block_dims != 0) {
    return "chunk_block_dims must be a multiple of 16 that divides head_dim";
  }
  if (tiles.wgmma == 0) return nullptr;
  if (target.arch != "sm_90a") return "wgmma needs sm_90a";
  if (tiles.tokens != 64 || tiles.block_dims != 64 || tiles.mover_warps != 4) {
    return "wgmma needs a warpgroup for each role: 64 tokens, 64 dims and 4 mover warps";
  }
  if (descriptor.state_dim != 64 && descriptor.state_dim != 128) {
    return "wgmma needs a state_dim of 64 or 128";
  }
  return nullptr;
}

// As Shared of chunk_layout.cuh, which asserts it.
int chunk_shared_bytes(const Descriptor& descriptor, const ChunkTiles& tiles, Pass pass) {
  constexpr int kOrderBytes = 256;
  constexpr int kDecayBytes = 16;
  constexpr int kPanelRowBytes = 128;
  const bool outputs = pass == Pass::kOutput;
  const int state_row = ceil_div(descriptor.state_dim, 64) * kPanelRowBytes;
  const int channel_row = kElementBytes * tiles.block_dims + 16;
  const int stage_row = (outputs ? 2 : 1) * state_row +
                        (outputs && descriptor.gate ? 2 : 1) * channel_row + kDecayBytes;
  const int scores_row = outputs ? 2 * kPanelRowBytes : 0;
  return tiles.tokens * (tiles.stages * stage_row + scores_row) + kOrderBytes;
}

}  // namespace

Config to_config(const Descriptor& descriptor, const Tiles& tiles) {
  Config config;
  write_tiles<StepTiles>(tiles.step, kStepFields, "step_", config);
  if (descriptor.version == 1) {
    write_tiles<ScanTiles>(tiles.scan, kScanFields, "scan_", config);
  } else {
    write_tiles<ChunkTiles>(tiles.chunk, kChunkFields, "chunk_", config);
  }
  return config;
}

Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target) {
  Tiles tiles{.step = read_tiles<StepTiles>(config, kStepFields, "step_")};
  if (descriptor.version == 1) {
    tiles.scan = read_tiles<ScanTiles>(config, kScanFields, "scan_");
  } else {
    tiles.chunk = read_tiles<ChunkTiles>(config, kChunkFields, "chunk_");
  }
  refuse_unknown_fields(config, to_config(descriptor, tiles));
  if (const std::optional<std::string> rule = broken_rule(descriptor, tiles, target)) {
    fail(KILN_INVALID_ARGUMENT, "the config is illegal: {}", *rule);
  }
  return tiles;
}

std::optional<std::string> broken_rule(const Descriptor& descriptor, const Tiles& tiles,
                                       const Target& target) {
  if (!are_powers_of_two({tiles.step.rows, tiles.step.vectors})) {
    return "step_rows and step_vectors must be powers of two";
  }
  if (const char* rule = descriptor.version == 1
                             ? broken_scan_rule(descriptor, tiles)
                             : broken_chunk_rule(descriptor, tiles.chunk, target)) {
    return rule;
  }
  const int bytes = scan_shared_bytes(descriptor, tiles, Pass::kOutput);
  if (bytes <= target.shared_bytes_per_block) return std::nullopt;
  return fmt::format("it needs {} bytes of shared memory, and a block has {}", bytes,
                     target.shared_bytes_per_block);
}

int step_lanes(const Descriptor& descriptor, const StepTiles& tiles) {
  const int row_vectors = descriptor.state_dim * descriptor.state_value_bytes() / 16;
  return std::clamp(row_vectors / tiles.vectors, 1, 32);
}

int step_blocks_per_request(const Descriptor& descriptor, const StepTiles& tiles) {
  return ceil_div(descriptor.channels(),
                  32 * tiles.warps / step_lanes(descriptor, tiles) * tiles.rows);
}

int scan_threads(const Descriptor& descriptor, const Tiles& tiles, Pass pass) {
  if (descriptor.version == 1) {
    const ScanTiles& scan = tiles.scan;
    return descriptor.state_dim / scan.lane_states * scan.block_channels / scan.lane_channels;
  }
  const int score_warps = pass == Pass::kOutput ? tiles.chunk.tokens / 16 : 0;
  return 32 * (tiles.chunk.block_dims / 16 + score_warps + tiles.chunk.mover_warps);
}

int scan_shared_bytes(const Descriptor& descriptor, const Tiles& tiles, Pass pass) {
  if (descriptor.version == 2) return chunk_shared_bytes(descriptor, tiles.chunk, pass);
  // As Tile of scan.cu, which asserts it.
  const ScanTiles& scan = tiles.scan;
  const int outputs = pass == Pass::kOutput ? descriptor.state_dim / scan.lane_states : 0;
  return 4 * scan.tile_tokens * ((2 + outputs) * scan.block_channels + 2 * descriptor.state_dim);
}

int scan_blocks_per_span(const Descriptor& descriptor, const Tiles& tiles) {
  return descriptor.channels() /
         (descriptor.version == 1 ? tiles.scan.block_channels : tiles.chunk.block_dims);
}

}  // namespace kiln::mamba
