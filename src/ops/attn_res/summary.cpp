#include <algorithm>
#include <array>

#include "attn_res/params.h"
#include "ops/attn_res/arguments.h"
#include "ops/attn_res/team.h"
#include "ops/families.h"
#include "ops/residual/token_operation.h"
#include "ops/resources.h"

namespace kiln::attn_res {
namespace {

using residual::rows_of;

constexpr int kPieceColumns = 32;
constexpr int kMostMmaWarps = 16;

struct Tiles : TeamTiles {
  int mma = 0;              // 1: on tensor cores, where a lane's chunks are of a warp's pieces
  int cluster_tokens = 0;   // the most that a cluster then takes
  int prefetch_tokens = 0;  // how far ahead blocks are asked into L2
};

constexpr std::array<TileField<Tiles>, 6> kTileFields = {{
    {"lane_chunks", &Tiles::lane_chunks, 1, kMostLaneChunks},
    {"cluster_blocks", &Tiles::cluster_blocks, 1, kMostClusterBlocks},
    {"blocks_per_sm", &Tiles::blocks_per_sm, 1, kMostBlocksPerSm},
    {"mma", &Tiles::mma, 0, 1},
    {"cluster_tokens", &Tiles::cluster_tokens, 1, 1024},
    {"prefetch_tokens", &Tiles::prefetch_tokens, 0, 8},
}};

int mma_warps(const SummaryDescriptor& descriptor, const TeamTiles& team) {
  return std::max(
      ceil_div(descriptor.hidden, team.cluster_blocks * team.lane_chunks * kPieceColumns),
      ceil_div(kTileSums, 32));
}

// Null if tensor cores can serve with this team.
const char* mma_flaw(const SummaryDescriptor& descriptor, const TeamTiles& team,
                     const Target& target) {
  if (target.arch != "sm_90a" || team.cluster_blocks == 1) return "mma needs a cluster, on sm_90a";
  if (descriptor.max_blocks > kTileBlocks) return "mma needs max_blocks to be at most 8";
  if (mma_warps(descriptor, team) > kMostMmaWarps) return "mma needs more lane_chunks";
  return nullptr;
}

class SummaryLauncher final : public Launcher {
 public:
  SummaryLauncher(const Kernel& kernel, const Tiles& tiles, const Target& target, double eps)
      : kernel_(kernel),
        cluster_blocks_(tiles.cluster_blocks),
        most_cluster_tokens_(tiles.mma == 1 ? tiles.cluster_tokens : 1),
        resident_clusters_(std::max(target.sm_count / cluster_blocks_ - 2, 1)),
        eps_(static_cast<float>(eps)) {}

  void launch(const void* untyped, CUdeviceptr /*workspace*/, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_attn_res_summary_args*>(untyped);
    const auto tokens = static_cast<int>(args.blocks->shape[0]);
    if (tokens == 0) return;
    const int cluster_tokens = std::min(ceil_div(tokens, resident_clusters_), most_cluster_tokens_);
    const SummaryParams params{.blocks = rows_of(args.blocks),
                               .queries = rows_of<float>(args.queries),
                               .summaries = rows_of(args.summaries),
                               .lse = rows_of<float>(args.lse),
                               .block_count = static_cast<int>(args.blocks->shape[1]),
                               .query_count = static_cast<int>(args.queries->shape[0]),
                               .tokens = tokens,
                               .cluster_tokens = cluster_tokens,
                               .eps = eps_};
    kernel_.launch(ceil_div(tokens, cluster_tokens) * cluster_blocks_, &params, stream);
  }

 private:
  Kernel kernel_;
  int cluster_blocks_;
  int most_cluster_tokens_;
  int resident_clusters_;  // at least: a cluster cannot span the GPU's groups of SMs
  float eps_;
};

class Summary final
    : public residual::TokenOperation<SummaryDescriptor, kiln_attn_res_summary_args, Tiles> {
 public:
  using TokenOperation::TokenOperation;

  [[nodiscard]] int template_version() const override { return 1; }

 private:
  [[nodiscard]] const char* flaw_of(const Tiles& tiles, const Target& target) const override {
    return tiles.mma == 1 ? mma_flaw(parsed(), tiles, target) : team_flaw(tiles, target);
  }

  [[nodiscard]] std::vector<KernelSpec> kernels_for(const Tiles& tiles,
                                                    const Target& /*target*/) const override {
    if (tiles.mma == 0) {
      return {team_kernel("summary", parsed(), tiles, {{"kMaxBlocks", parsed().max_blocks}})};
    }
    return {{.entry = "attn_res_summary_mma",
             .template_path = "attn_res/summary_mma.cu",
             .element = parsed().dtype,
             .threads = 32 * mma_warps(parsed(), tiles),
             .constants = {{"kHidden", parsed().hidden},
                           {"kClusterBlocks", tiles.cluster_blocks},
                           {"kPieces", tiles.lane_chunks},
                           {"kPrefetchTokens", tiles.prefetch_tokens}}}};
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher_for(const Tiles& tiles,
                                                       std::span<const Kernel> loaded,
                                                       const Target& target) const override {
    return std::make_unique<SummaryLauncher>(loaded.front(), tiles, target, parsed().norm_eps);
  }

  [[nodiscard]] std::vector<Tiles> guesses(residual::TokenBucket bucket,
                                           const Target& target) const override {
    const auto guess = [&](int blocks) {
      TeamTiles team = team_of(parsed().hidden, blocks, 256, 96, 8 * parsed().max_blocks, target);
      team.blocks_per_sm = std::max(team.blocks_per_sm, 1);
      return Tiles{team, /*mma=*/0, /*cluster_tokens=*/1};
    };
    // The queries take 24 registers for each chunk.
    TeamTiles team{.lane_chunks = 2, .cluster_blocks = 2, .blocks_per_sm = 1};
    while (team.cluster_blocks < 8 && mma_warps(parsed(), team) > kMostMmaWarps) {
      team.cluster_blocks *= 2;
    }
    if (mma_flaw(parsed(), team, target) == nullptr) {
      const int ahead = bucket == residual::kManyTokens ? 3 : 0;
      return {{team, /*mma=*/1, /*cluster_tokens=*/32, ahead}, guess(8)};
    }
    if (bucket == residual::kTokens16) return {guess(8), guess(4)};
    return {guess(8), guess(4), guess(2)};
  }
};

}  // namespace

std::unique_ptr<Operation> make_summary_operation(const Json& descriptor) {
  return std::make_unique<Summary>(parse_summary_descriptor(descriptor), kTileFields);
}

}  // namespace kiln::attn_res
