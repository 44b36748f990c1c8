#include <array>

#include "attn_res/params.h"
#include "ops/attn_res/arguments.h"
#include "ops/attn_res/team.h"
#include "ops/families.h"
#include "ops/residual/token_operation.h"
#include "ops/tile_fields.h"

namespace kiln::attn_res {
namespace {

using residual::data_or_null;
using residual::rows_of;

struct Tiles {
  TeamTiles team;
  int sources_in_flight = 0;  // rows that are loaded together
  int prefetch_rows = 0;      // that are asked into L2 ahead of those
};

constexpr std::array<TileField<Tiles>, 2> kTileFields = {{
    {"sources_in_flight", &Tiles::sources_in_flight, 2, 16},
    {"prefetch_rows", &Tiles::prefetch_rows, 0, 16},
}};

Config to_config(const Tiles& tiles) {
  Config config;
  write_team(tiles.team, config);
  write_tiles<Tiles>(tiles, kTileFields, "", config);
  return config;
}

Tiles legal_tiles(const Config& config) {
  auto tiles = read_tiles<Tiles>(config, kTileFields, "");
  tiles.team = read_team(config);
  refuse_unknown_fields(config, to_config(tiles));
  return tiles;
}

class MergeLauncher final : public Launcher {
 public:
  MergeLauncher(const Kernel& kernel, int cluster_blocks, double eps)
      : kernel_(kernel), cluster_blocks_(cluster_blocks), eps_(static_cast<float>(eps)) {}

  void launch(const void* untyped, CUdeviceptr /*workspace*/, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_attn_res_args*>(untyped);
    const std::int64_t tokens = args.prefix->shape[0];
    if (tokens == 0) return;
    MergeParams params{.prefix = rows_of(args.prefix),
                       .y = rows_of(args.y),
                       .blocks = rows_of(args.summary),
                       .block_logit = rows_of<float>(args.summary_lse),
                       .query = data_or_null<float>(args.query),
                       .norm_weight = data_or_null(args.norm_weight),
                       .out = rows_of(args.out),
                       .block_count = args.summary != nullptr ? 1 : 0,
                       .restart = args.restart == 1,
                       .eps = eps_};
    if (args.blocks != nullptr) {
      params.blocks = rows_of(args.blocks);
      params.block_count = static_cast<int>(args.blocks->shape[1]);
    }
    kernel_.launch(static_cast<unsigned>(tokens * cluster_blocks_), &params, stream);
  }

 private:
  Kernel kernel_;
  int cluster_blocks_;
  float eps_;
};

class Merge final : public residual::TokenOperation<Descriptor, kiln_attn_res_args> {
 public:
  using TokenOperation::TokenOperation;

  [[nodiscard]] int template_version() const override { return 1; }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& target) const override {
    const Tiles tiles = legal_tiles(config);
    return {team_kernel(
        "merge", parsed(), tiles.team,
        {{"kSourcesInFlight", tiles.sources_in_flight}, {"kPrefetchRows", tiles.prefetch_rows}},
        target)};
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& /*target*/) const override {
    return std::make_unique<MergeLauncher>(loaded.front(), legal_tiles(config).team.cluster_blocks,
                                           parsed().norm_eps);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& /*limits*/,
                                            const Target& /*target*/) const override {
    return 0;
  }

 private:
  [[nodiscard]] std::vector<Config> guesses(residual::TokenBucket bucket,
                                            const Target& target) const override {
    const auto guess = [&](int blocks, int threads, int sources) {
      for (;; --sources) {
        TeamTiles team = team_of(parsed().hidden, blocks, threads, 32, 4 + 8 * sources, target);
        if (team.blocks_per_sm == 0 && sources > 2) continue;
        if (team.blocks_per_sm == 0 || bucket == residual::kTokens16) team.blocks_per_sm = 1;
        return to_config({team, sources, bucket == residual::kManyTokens ? 2 : 0});
      }
    };
    if (bucket == residual::kTokens16)
      return {guess(8, 512, 9), guess(4, 512, 9), guess(1, 512, 9)};
    if (bucket == residual::kTokens256)
      return {guess(1, 512, 5), guess(2, 512, 9), guess(1, 512, 3)};
    return {guess(1, 512, 2), guess(4, 256, 5), guess(4, 256, 3), guess(1, 512, 5)};
  }
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  const Descriptor parsed = parse_descriptor(descriptor);
  return std::make_unique<Merge>(parsed, residual::canonical_json("attn_res", parsed));
}

}  // namespace kiln::attn_res
