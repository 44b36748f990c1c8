#include <algorithm>

#include "attn_res/params.h"
#include "ops/attn_res/arguments.h"
#include "ops/attn_res/team.h"
#include "ops/families.h"
#include "ops/residual/token_operation.h"
#include "ops/tile_fields.h"

namespace kiln::attn_res {
namespace {

using residual::rows_of;

Config to_config(const TeamTiles& team) {
  Config config;
  write_team(team, config);
  return config;
}

TeamTiles legal_team(const Config& config) {
  const TeamTiles team = read_team(config);
  refuse_unknown_fields(config, to_config(team));
  return team;
}

class SummaryLauncher final : public Launcher {
 public:
  SummaryLauncher(const Kernel& kernel, int cluster_blocks, double eps)
      : kernel_(kernel), cluster_blocks_(cluster_blocks), eps_(static_cast<float>(eps)) {}

  void launch(const void* untyped, CUdeviceptr /*workspace*/, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_attn_res_summary_args*>(untyped);
    const std::int64_t tokens = args.blocks->shape[0];
    if (tokens == 0) return;
    const SummaryParams params{.blocks = rows_of(args.blocks),
                               .queries = rows_of<float>(args.queries),
                               .summaries = rows_of(args.summaries),
                               .lse = rows_of<float>(args.lse),
                               .block_count = static_cast<int>(args.blocks->shape[1]),
                               .query_count = static_cast<int>(args.queries->shape[0]),
                               .eps = eps_};
    kernel_.launch(static_cast<unsigned>(tokens * cluster_blocks_), &params, stream);
  }

 private:
  Kernel kernel_;
  int cluster_blocks_;
  float eps_;
};

class Summary final
    : public residual::TokenOperation<SummaryDescriptor, kiln_attn_res_summary_args> {
 public:
  using TokenOperation::TokenOperation;

  [[nodiscard]] int template_version() const override { return 1; }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& target) const override {
    return {team_kernel("summary", parsed(), legal_team(config),
                        {{"kMaxBlocks", parsed().max_blocks}}, target)};
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& /*target*/) const override {
    return std::make_unique<SummaryLauncher>(loaded.front(), legal_team(config).cluster_blocks,
                                             parsed().norm_eps);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& /*limits*/,
                                            const Target& /*target*/) const override {
    return 0;
  }

 private:
  [[nodiscard]] std::vector<Config> guesses(residual::TokenBucket bucket,
                                            const Target& target) const override {
    const auto guess = [&](int blocks) {
      TeamTiles team = team_of(parsed().hidden, blocks, 256, 96, 8 * parsed().max_blocks, target);
      team.blocks_per_sm = std::max(team.blocks_per_sm, 1);
      return to_config(team);
    };
    if (bucket == residual::kTokens16) return {guess(8), guess(4)};
    return {guess(8), guess(4), guess(2)};
  }
};

}  // namespace

std::unique_ptr<Operation> make_summary_operation(const Json& descriptor) {
  const SummaryDescriptor parsed = parse_summary_descriptor(descriptor);
  Json canonical = residual::canonical_json("attn_res_summary", parsed);
  canonical["max_blocks"] = parsed.max_blocks;
  return std::make_unique<Summary>(parsed, canonical);
}

}  // namespace kiln::attn_res
