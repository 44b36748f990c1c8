#include "ops/mamba/kernels.h"

#include "ops/resources.h"

namespace kiln::mamba {
namespace {

KernelSpec spec_of(const Descriptor& descriptor, const std::string& name, int threads,
                   std::vector<Constant> constants) {
  constants.insert(constants.begin(), {{"kHeads", descriptor.heads},
                                       {"kHeadDim", descriptor.head_dim},
                                       {"kGroups", descriptor.groups},
                                       {"kStateDim", descriptor.state_dim},
                                       {"kFloatState", descriptor.float_state},
                                       {"kGate", descriptor.gate}});
  return {.entry = "mamba_" + name,
          .template_path = "mamba/" + name + ".cu",
          .element = descriptor.dtype,
          .threads = threads,
          .constants = std::move(constants)};
}

KernelSpec step_spec(const Descriptor& descriptor, const StepTiles& tiles) {
  return spec_of(descriptor, "step", 32 * tiles.warps,
                 {{"kLanes", step_lanes(descriptor, tiles)}, {"kRows", tiles.rows}});
}

KernelSpec scan_spec(const Descriptor& descriptor, const Tiles& tiles, Pass pass) {
  const int threads = scan_threads(descriptor, tiles, pass);
  const ScanTiles& scan = tiles.scan;
  const ChunkTiles& chunk = tiles.chunk;
  KernelSpec spec = descriptor.version == 1 ? spec_of(descriptor, "scan", threads,
                                                      {{"kBlockChannels", scan.block_channels},
                                                       {"kLaneStates", scan.lane_states},
                                                       {"kLaneChannels", scan.lane_channels},
                                                       {"kTileTokens", scan.tile_tokens},
                                                       {"kBurstTokens", scan.burst_tokens}})
                                            : spec_of(descriptor, "chunk_scan", threads,
                                                      {{"kChunkTokens", chunk.tokens},
                                                       {"kBlockDims", chunk.block_dims},
                                                       {"kStages", chunk.stages},
                                                       {"kWgmma", chunk.wgmma != 0}});
  spec.constants.push_back({"kSummarize", pass == Pass::kSummarize});
  spec.shared_bytes = scan_shared_bytes(descriptor, tiles, pass);
  if (chunk.wgmma != 0) {
    spec.wgmma_shapes = {{.n = chunk.tokens, .a_in_registers = true},
                         {.n = descriptor.state_dim, .a_in_registers = true, .b_transposed = true}};
  }
  return spec;
}

KernelSpec norm_spec(const Descriptor& descriptor) {
  constexpr int kWarpChannels = 32 * 4 * 8;  // four 16-byte chunks for each lane
  const int warps = ceil_div(descriptor.channels() / descriptor.norm_groups, kWarpChannels);
  return spec_of(descriptor, "norm", 32 * warps, {{"kNormGroups", descriptor.norm_groups}});
}

}  // namespace

std::vector<KernelSpec> kernel_specs(const Descriptor& descriptor, const Tiles& tiles) {
  std::vector<KernelSpec> specs = {step_spec(descriptor, tiles.step),
                                   scan_spec(descriptor, tiles, Pass::kSummarize),
                                   scan_spec(descriptor, tiles, Pass::kOutput)};
  if (descriptor.norm_groups > 0) specs.push_back(norm_spec(descriptor));
  return specs;
}

}  // namespace kiln::mamba
