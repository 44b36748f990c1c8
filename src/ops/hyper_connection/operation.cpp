#include <string>
#include <utility>

#include "hyper_connection/params.h"
#include "ops/families.h"
#include "ops/hyper_connection/arguments.h"
#include "ops/hyper_connection/launcher.h"
#include "ops/residual/token_operation.h"
#include "ops/resources.h"

namespace kiln::hyper_connection {
namespace {

constexpr int kActivateThreads = 256;

// That a warp of the thin down projection has the registers to load together.
int most_pieces(int warps, const Target& target) {
  if (target.arch != "sm_90a") return 3;
  if (warps > 12) return 5;
  return warps > 8 ? 7 : 10;
}

class HyperConnection final
    : public residual::TokenOperation<Descriptor, kiln_hyper_connection_args, Tiles> {
 public:
  using TokenOperation::TokenOperation;

  [[nodiscard]] int template_version() const override { return 2; }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& limits,
                                            const Target& target) const override {
    return hyper_connection::workspace_bytes(parsed(), limits.max_tokens, target);
  }

 private:
  [[nodiscard]] std::vector<Tiles> guesses(residual::TokenBucket bucket,
                                           const Target& target) const override {
    return guess_tiles(parsed(), bucket, target);
  }

  [[nodiscard]] const char* flaw_of(const Tiles& tiles, const Target& target) const override {
    return tile_flaw(parsed(), tiles, target);
  }

  [[nodiscard]] std::vector<KernelSpec> kernels_for(const Tiles& tiles,
                                                    const Target& target) const override {
    std::vector<KernelSpec> specs = {spec("combine", 32 * tiles.combine_warps, {})};
    auto [down, up] = projections(tiles, target);
    down.shared_bytes = down_shared_bytes(parsed(), tiles);
    up.shared_bytes = up_shared_bytes(parsed(), tiles);
    specs.insert(specs.end(), {down, up});
    if (!tiles.thin()) {
      specs.push_back(spec("activate", kActivateThreads, {{"kSplitLanes", tiles.split_lanes}}));
    }
    return specs;
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher_for(const Tiles& tiles,
                                                       std::span<const Kernel> loaded,
                                                       const Target& target) const override {
    return make_launcher(parsed(), tiles, loaded, target);
  }

  [[nodiscard]] KernelSpec spec(const std::string& name, int threads,
                                std::vector<Constant> constants) const {
    constants.insert(constants.end(), {{"kHidden", parsed().hidden},
                                       {"kRank", parsed().rank},
                                       {"kZeroCentered", parsed().zero_centered_norm}});
    return {.entry = "hyper_connection_" + name,
            .template_path = "hyper_connection/" + name + ".cu",
            .element = parsed().dtype,
            .threads = threads,
            .constants = std::move(constants)};
  }

  // Down, and up.
  [[nodiscard]] std::pair<KernelSpec, KernelSpec> projections(const Tiles& tiles,
                                                              const Target& target) const {
    if (tiles.schedule == kBulk) {
      return {spec("down_bulk", 32 * tiles.down_warps, {{"kBlockOutputs", tiles.block_outputs}}),
              spec("up_thin", 32 * tiles.up_warps,
                   {{"kBulk", true}, {"kHeadStartClocks", tiles.head_start_clocks}})};
    }
    if (tiles.schedule == kThin) {
      return {spec("down_thin", 32 * tiles.down_warps,
                   {{"kMostPieces", most_pieces(tiles.down_warps, target)}}),
              spec("up_thin", 32 * tiles.up_warps, {{"kBulk", false}, {"kHeadStartClocks", 0}})};
    }
    const Constant tokens{"kTileTokens", tiles.tokens()};
    if (tiles.schedule == kMma) {
      return {spec("down_mma", 2 * kWarpgroupThreads, {tokens}),
              spec("up_mma", kWarpgroupThreads, {tokens, {"kColumns", tiles.up_columns}})};
    }
    const auto ringed = [&](const char* name, int weight_stages, int token_stages,
                            std::initializer_list<int> widths) {
      KernelSpec kernel =
          spec(name, (tiles.warpgroups + 1) * kWarpgroupThreads,
               {tokens, {"kWeightStages", weight_stages}, {"kTokenStages", token_stages}});
      for (const int n : widths) kernel.wgmma_shapes.push_back({.n = n, .a_in_registers = true});
      return kernel;
    };
    const int half_rank = parsed().rank / 2;
    return {ringed("down_wgmma", tiles.down_weight_stages, tiles.down_token_stages,
                   {half_rank, half_rank + kExtraOutputs}),
            ringed("up_wgmma", tiles.up_weight_stages, tiles.up_token_stages, {2 * kStepColumns})};
  }
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<HyperConnection>(parse_descriptor(descriptor), tile_fields());
}

}  // namespace kiln::hyper_connection
