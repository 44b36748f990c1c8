// The tile parameters of Mamba's kernels, and what follows from them.
#pragma once

#include <optional>
#include <string>

#include "ops/mamba/descriptor.h"
#include "ops/operation.h"

namespace kiln::mamba {

// templates/mamba/step.cu
struct StepTiles {
  int warps = 0;
  int rows = 0;     // channels of one thread
  int vectors = 0;  // 16-byte parts of a channel's state that a thread takes, at least
};

// templates/mamba/scan.cu: Mamba-1.
struct ScanTiles {
  int block_channels = 0;
  int lane_states = 0;
  int lane_channels = 0;
  int tile_tokens = 0;
  int burst_tokens = 0;
};

// templates/mamba/chunk_scan.cu: Mamba-2.
struct ChunkTiles {
  int tokens = 0;
  int block_dims = 0;  // of a head
  int stages = 0;
  int mover_warps = 0;
  int wgmma = 0;
};

struct Tiles {
  StepTiles step;
  ScanTiles scan;
  ChunkTiles chunk;
};

enum class Pass : std::uint8_t { kSummarize, kOutput };

Config to_config(const Descriptor& descriptor, const Tiles& tiles);

// Throws KILN_INVALID_ARGUMENT unless the config is whole and legal.
Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target);

// The rule that the tiles break, if any.
std::optional<std::string> broken_rule(const Descriptor& descriptor, const Tiles& tiles,
                                       const Target& target);

int step_lanes(const Descriptor& descriptor, const StepTiles& tiles);
int step_blocks_per_request(const Descriptor& descriptor, const StepTiles& tiles);

// Of the scan that the descriptor's version uses.
int scan_threads(const Descriptor& descriptor, const Tiles& tiles, Pass pass);
int scan_shared_bytes(const Descriptor& descriptor, const Tiles& tiles, Pass pass);
int scan_blocks_per_span(const Descriptor& descriptor, const Tiles& tiles);

}  // namespace kiln::mamba
