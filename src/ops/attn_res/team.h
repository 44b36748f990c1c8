// The shape of the team that takes one token, as templates/residual/team.cuh has it.
#pragma once

#include <string>

#include "ops/residual/common.h"

namespace kiln::attn_res {

constexpr int kMostLaneChunks = 8;
constexpr int kMostClusterBlocks = 8;
constexpr int kMostBlocksPerSm = 8;

struct TeamTiles {
  int lane_chunks = 0;     // 16-byte chunks of a row that one thread takes
  int cluster_blocks = 0;  // that share a token
  int blocks_per_sm = 0;   // caps the registers
};

// Teams of `blocks` where the target has clusters, in blocks of at most `threads`. As many blocks
// share an SM as leave each thread `fixed_registers`, and `chunk_registers` for each chunk. That
// may be none.
TeamTiles team_of(int hidden, int blocks, int threads, int fixed_registers, int chunk_registers,
                  const Target& target);

// Null if the team is legal.
const char* team_flaw(const TeamTiles& team, const Target& target);

// Of templates/attn_res/<name>.cu, or of its twin for clusters.
KernelSpec team_kernel(const std::string& name, const residual::RowFormat& format,
                       const TeamTiles& team, std::vector<Constant> constants);

}  // namespace kiln::attn_res
