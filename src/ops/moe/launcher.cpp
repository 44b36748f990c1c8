#include "ops/moe/launcher.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "descriptor/tensor.h"
#include "ops/moe/routing.h"
#include "ops/moe/workspace.h"

namespace kiln::moe {
namespace {

// The order of kernel_specs().
enum KernelIndex : std::uint8_t { kGroup, kCombine, kFirstGemm };

// A lane keeps its share of a token's scores in registers.
int group_threads(const Routing& routing) {
  const int group_lanes = 32 / static_cast<int>(std::bit_ceil<unsigned>(routing.groups));
  const int lane_experts = ceil_div(routing.experts / routing.groups, group_lanes);
  if (lane_experts <= 12) return 1024;
  return lane_experts <= 24 ? 512 : 256;
}

class MoeLauncher final : public Launcher {
 public:
  MoeLauncher(const Descriptor& descriptor, const gemm::Selection& selection,
              std::span<const Kernel> kernels, const Target& target)
      : descriptor_(descriptor),
        sm_count_(target.sm_count),
        token_tile_(selection.token_tile()),
        most_chunk_tokens_(most_chunk_tokens(descriptor)),
        group_(kernels[kGroup]),
        combine_(kernels[kCombine]),
        gemms_(selection.launchers(kernels.subspan(kFirstGemm), target)) {}

  void launch(const void* untyped, CUdeviceptr base, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_moe_args*>(untyped);
    const std::int64_t tokens = args.x->shape[0];
    if (tokens == 0) return;
    const std::int64_t step = chunk_tokens(tokens, most_chunk_tokens_);
    const Workspace workspace = carve_workspace(base, descriptor_, step);
    // A chunk touches only its own rows of x and out, so they may be one tensor.
    for (std::int64_t first = 0; first < tokens; first += step) {
      const Chunk chunk{first, std::min(step, tokens - first)};
      launch_grouping(args, chunk, workspace, stream);
      const gemm::Stripes stripes = launch_projections(args, chunk, workspace, stream);
      launch_combine(*args.out, chunk, workspace, stripes, stream);
    }
  }

 private:
  struct Chunk {
    std::int64_t first_token;
    std::int64_t tokens;

    [[nodiscard]] unsigned short* rows_in(const DLTensor& tensor) const {
      return address_of<unsigned short>(tensor) + first_token * stride_of(tensor, 0);
    }
  };

  void launch_grouping(const kiln_moe_args& args, Chunk chunk, const Workspace& workspace,
                       const Stream& stream) const {
    const unsigned blocks = group_blocks(chunk.tokens);
    GroupParams params{.route = route_params(descriptor_, args),
                       .grouping = workspace.grouping,
                       .slots = workspace.slots,
                       .choices = workspace.choices,
                       .block_counts = workspace.block_counts,
                       .stripe_reports = workspace.stripe_reports,
                       .first_token = static_cast<int>(chunk.first_token),
                       .tokens = static_cast<int>(chunk.tokens),
                       .token_tile = token_tile_,
                       .count = true,
                       .place = blocks == 1};
    group_.launch(blocks, &params, stream);
    if (params.place) return;
    params.count = false;
    params.place = true;
    group_.launch(blocks, &params, stream);
  }

  [[nodiscard]] gemm::Stripes launch_projections(const kiln_moe_args& args, Chunk chunk,
                                                 const Workspace& workspace,
                                                 const Stream& stream) const {
    const std::int64_t slots = chunk.tokens * descriptor_.slots();
    const std::int64_t tiles =
        gemm::most_token_tiles(descriptor_.stored_experts(), slots, token_tile_);
    gemms_.front()->launch({.weights = &args.gate_up,
                            .grouping = workspace.grouping,
                            .x = chunk.rows_in(*args.x),
                            .x_stride = stride_of(*args.x, 0),
                            .x_rows = chunk.tokens,
                            .out = workspace.activations,
                            .out_stride = descriptor_.intermediate,
                            .most_token_tiles = tiles,
                            .scratch = workspace.gate_up_scratch,
                            .grouping_is_old = false},
                           stream);
    const gemm::Call down{.weights = &args.down,
                          .grouping = workspace.grouping,
                          .x = workspace.activations,
                          .x_stride = descriptor_.intermediate,
                          .x_rows = slots,
                          .out = workspace.expert_outputs,
                          .out_stride = descriptor_.hidden,
                          .most_token_tiles = tiles,
                          .scratch = workspace.down_scratch,
                          .grouping_is_old = true,
                          .stripe_reports = workspace.stripe_reports};
    gemms_.back()->launch(down, stream);
    return gemms_.back()->stripes(down);
  }

  void launch_combine(const DLTensor& out, Chunk chunk, const Workspace& workspace,
                      const gemm::Stripes& stripes, const Stream& stream) const {
    const CombineParams params{.slots = workspace.slots,
                               .rows = workspace.expert_outputs,
                               .out = chunk.rows_in(out),
                               .out_stride = stride_of(out, 0),
                               .tokens = static_cast<int>(chunk.tokens),
                               .stripes = stripes};
    const auto blocks = [&](int columns) {
      return ceil_div<std::int64_t>(chunk.tokens * columns / 8, combine_.threads);
    };
    // Two blocks fit beside each of a striped GEMM's.
    combine_.launch(stripes.columns > 0
                        ? std::min(blocks(stripes.columns), std::int64_t{2} * sm_count_)
                        : blocks(descriptor_.hidden),
                    &params, stream);
  }

  Descriptor descriptor_;
  int sm_count_;
  int token_tile_;
  std::int64_t most_chunk_tokens_;
  Kernel group_;
  Kernel combine_;
  std::vector<std::unique_ptr<gemm::GemmLauncher>> gemms_;  // gate/up, then down
};

}  // namespace

std::vector<KernelSpec> kernel_specs(const Descriptor& descriptor,
                                     const gemm::Selection& selection) {
  const bool striped = selection.writes_stripes();
  std::vector<KernelSpec> specs = {{.entry = "moe_group",
                                    .template_path = "moe/group.cu",
                                    .threads = group_threads(descriptor.routing),
                                    .constants = routing_constants(descriptor)},
                                   {.entry = "moe_combine",
                                    .template_path = "moe/combine.cu",
                                    .element = descriptor.dtype,
                                    .threads = 128,
                                    .constants = {{"kHidden", descriptor.hidden},
                                                  {"kSlots", descriptor.slots()},
                                                  {"kStriped", striped},
                                                  {"kBlocksPerSm", striped ? 8 : 1}}}};
  specs[kGroup].constants.push_back({"kWeightOnInput", descriptor.weight_on_input});
  selection.append_kernels(specs);
  return specs;
}

std::unique_ptr<Launcher> make_launcher(const Descriptor& descriptor,
                                        const gemm::Selection& selection,
                                        std::span<const Kernel> kernels, const Target& target) {
  return std::make_unique<MoeLauncher>(descriptor, selection, kernels, target);
}

}  // namespace kiln::moe
