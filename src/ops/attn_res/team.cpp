#include "ops/attn_res/team.h"

#include <algorithm>
#include <utility>

#include "ops/resources.h"

namespace kiln::attn_res {
namespace {

constexpr int kThreadsPerSm = 1536;  // the least of any target

bool has_clusters(const Target& target) { return target.arch == "sm_90a"; }

}  // namespace

TeamTiles team_of(int hidden, int blocks, int threads, int fixed_registers, int chunk_registers,
                  const Target& target) {
  constexpr int kWarpElements = 256;
  TeamTiles team{.cluster_blocks = has_clusters(target) ? blocks : 1};
  while (team.cluster_blocks > ceil_div(hidden, kWarpElements)) team.cluster_blocks /= 2;
  team.lane_chunks = residual::lane_chunks_for_row(hidden, threads * team.cluster_blocks);
  // Each quarter of an SM has its own registers, and gives them out by eights.
  const int registers = round_up(fixed_registers + team.lane_chunks * chunk_registers, 8);
  const int resident =
      std::min(kRegistersPerSm / registers / kWarpgroupThreads * kWarpgroupThreads, kThreadsPerSm);
  team.blocks_per_sm =
      std::min(resident / residual::threads_for_row(hidden, team.lane_chunks, team.cluster_blocks),
               kMostBlocksPerSm);
  return team;
}

const char* team_flaw(const TeamTiles& team, const Target& target) {
  return team.cluster_blocks > 1 && !has_clusters(target) ? "a cluster needs sm_90a" : nullptr;
}

KernelSpec team_kernel(const std::string& name, const residual::RowFormat& format,
                       const TeamTiles& team, std::vector<Constant> constants) {
  constants.insert(constants.end(), {{"kHidden", format.hidden},
                                     {"kClusterBlocks", team.cluster_blocks},
                                     {"kBlocksPerSm", team.blocks_per_sm}});
  const std::string kernel = team.cluster_blocks > 1 ? name + "_cluster" : name;
  return {
      .entry = "attn_res_" + kernel,
      .template_path = "attn_res/" + kernel + ".cu",
      .element = format.dtype,
      .threads = residual::threads_for_row(format.hidden, team.lane_chunks, team.cluster_blocks),
      .constants = std::move(constants)};
}

}  // namespace kiln::attn_res
