#include <string>

#include "hyper_connection/params.h"
#include "ops/families.h"
#include "ops/hyper_connection/arguments.h"
#include "ops/hyper_connection/launcher.h"
#include "ops/residual/token_operation.h"
#include "ops/resources.h"

namespace kiln::hyper_connection {
namespace {

constexpr int kActivateThreads = 128;

class HyperConnection final
    : public residual::TokenOperation<Descriptor, kiln_hyper_connection_args> {
 public:
  using TokenOperation::TokenOperation;

  [[nodiscard]] int template_version() const override { return 1; }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& target) const override {
    const Tiles tiles = legal_tiles(parsed(), config, target);
    const int rank = parsed().rank;
    const int threads = tiles.warpgroups * kWarpgroupThreads;
    const Constant tokens{"kTileTokens", tiles.tokens()};
    const Constant wgmma{"kWgmma", tiles.wgmma == 1};
    KernelSpec down = spec("down", tiles.wgmma == 1 ? threads : 2 * threads,
                           {wgmma,
                            tokens,
                            {"kStages", tiles.down_stages},
                            {"kHandOver", tiles.hand_over},
                            {"kPrefetchSteps", tiles.prefetch_steps}});
    down.shared_bytes = down_shared_bytes(parsed(), tiles);
    KernelSpec up = spec("up", threads,
                         {wgmma,
                          tokens,
                          {"kStages", tiles.up_stages},
                          {"kPrefetchLines", tiles.prefetch_steps},
                          {"kColumns", tiles.up_columns}});
    up.shared_bytes = up_shared_bytes(parsed(), tiles);
    if (tiles.wgmma == 1) {
      down.wgmma_shapes = {{.n = rank / 2}, {.n = rank / 2 + kExtraOutputs}};
      up.wgmma_shapes = {{.n = kStreams * tiles.up_columns, .a_in_registers = true}};
    }
    return {spec("combine", 32 * tiles.combine_warps, {}), down,
            spec("activate", kActivateThreads, {{"kSplitLanes", tiles.split_lanes}}), up};
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& target) const override {
    return make_launcher(parsed(), legal_tiles(parsed(), config, target), loaded, target);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& limits,
                                            const Target& target) const override {
    return hyper_connection::workspace_bytes(parsed(), limits.max_tokens, target);
  }

 private:
  [[nodiscard]] KernelSpec spec(const std::string& name, int threads,
                                std::vector<Constant> constants) const {
    constants.insert(constants.end(), {{"kHidden", parsed().hidden}, {"kRank", parsed().rank}});
    return {.entry = "hyper_connection_" + name,
            .template_path = "hyper_connection/" + name + ".cu",
            .element = parsed().dtype,
            .threads = threads,
            .constants = std::move(constants)};
  }

  [[nodiscard]] std::vector<Config> guesses(residual::TokenBucket bucket,
                                            const Target& target) const override {
    std::vector<Config> configs;
    for (const Tiles& tiles : guess_tiles(parsed(), bucket, target)) {
      configs.push_back(to_config(tiles));
    }
    return configs;
  }
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  const Descriptor parsed = parse_descriptor(descriptor);
  return std::make_unique<HyperConnection>(parsed, canonical_json(parsed));
}

}  // namespace kiln::hyper_connection
