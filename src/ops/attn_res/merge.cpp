#include <array>

#include "attn_res/params.h"
#include "ops/attn_res/arguments.h"
#include "ops/attn_res/team.h"
#include "ops/families.h"
#include "ops/residual/token_operation.h"

namespace kiln::attn_res {
namespace {

using residual::data_or_null;
using residual::rows_of;

struct Tiles : TeamTiles {
  int sources_in_flight = 0;  // rows that are loaded together
  int prefetch_rows = 0;      // that are asked into L2 ahead of those
};

constexpr std::array<TileField<Tiles>, 5> kTileFields = {{
    {"lane_chunks", &Tiles::lane_chunks, 1, kMostLaneChunks},
    {"cluster_blocks", &Tiles::cluster_blocks, 1, kMostClusterBlocks},
    {"blocks_per_sm", &Tiles::blocks_per_sm, 1, kMostBlocksPerSm},
    {"sources_in_flight", &Tiles::sources_in_flight, 2, 16},
    {"prefetch_rows", &Tiles::prefetch_rows, 0, 16},
}};

class MergeLauncher final : public Launcher {
 public:
  MergeLauncher(std::span<const Kernel> loaded, int cluster_blocks, double eps)
      : merge_(loaded[0]),
        summarized_(loaded[1]),
        cluster_blocks_(cluster_blocks),
        eps_(static_cast<float>(eps)) {}

  void launch(const void* untyped, CUdeviceptr /*workspace*/, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_attn_res_args*>(untyped);
    const std::int64_t tokens = args.prefix->shape[0];
    if (tokens == 0) return;
    const bool summarized = args.summary != nullptr;
    const MergeParams params{
        .prefix = rows_of(args.prefix),
        .y = rows_of(args.y),
        .blocks = rows_of(summarized ? args.summary : args.blocks),
        .summary_lse = rows_of<float>(args.summary_lse),
        .query = data_or_null<float>(args.query),
        .norm_weight = data_or_null(args.norm_weight),
        .out = rows_of(args.out),
        .block_count = args.blocks != nullptr ? static_cast<int>(args.blocks->shape[1]) : 0,
        .restart = args.restart == 1,
        .eps = eps_};
    const Kernel& kernel = summarized ? summarized_ : merge_;
    kernel.launch(static_cast<unsigned>(tokens * cluster_blocks_), &params, stream);
  }

 private:
  Kernel merge_, summarized_;
  int cluster_blocks_;
  float eps_;
};

class Merge final : public residual::TokenOperation<Descriptor, kiln_attn_res_args, Tiles> {
 public:
  using TokenOperation::TokenOperation;

  [[nodiscard]] int template_version() const override { return 2; }

 private:
  [[nodiscard]] const char* flaw_of(const Tiles& tiles, const Target& target) const override {
    return team_flaw(tiles, target);
  }

  [[nodiscard]] std::vector<KernelSpec> kernels_for(const Tiles& tiles,
                                                    const Target& /*target*/) const override {
    return {team_kernel("merge", parsed(), tiles,
                        {{"kSourcesInFlight", tiles.sources_in_flight},
                         {"kPrefetchRows", tiles.prefetch_rows}}),
            team_kernel("summarized", parsed(), tiles, {})};
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher_for(const Tiles& tiles,
                                                       std::span<const Kernel> loaded,
                                                       const Target& /*target*/) const override {
    return std::make_unique<MergeLauncher>(loaded, tiles.cluster_blocks, parsed().norm_eps);
  }

  [[nodiscard]] std::vector<Tiles> guesses(residual::TokenBucket bucket,
                                           const Target& target) const override {
    const auto guess = [&](int blocks, int threads, int sources) {
      for (;; --sources) {
        TeamTiles team = team_of(parsed().hidden, blocks, threads, 32, 4 + 8 * sources, target);
        if (team.blocks_per_sm == 0 && sources > 2) continue;
        if (team.blocks_per_sm == 0 || bucket == residual::kTokens16) team.blocks_per_sm = 1;
        return Tiles{team, sources, bucket == residual::kManyTokens ? 2 : 0};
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
  return std::make_unique<Merge>(parse_descriptor(descriptor), kTileFields);
}

}  // namespace kiln::attn_res
