#include "ops/placement/operation.h"

#include <algorithm>

#include "ops/family_operation.h"
#include "ops/placement/arguments.h"
#include "ops/placement/tiles.h"
#include "ops/resources.h"

namespace kiln::placement {
namespace {

enum BucketIndex : std::uint8_t { kFewPairs, kManyPairs };

constexpr int kMostFewPairs = 32768;
constexpr int kTypicalPairs[] = {1024, 131072};

int tiles_for(int pairs, int tile_pairs) { return std::max(ceil_div(pairs, tile_pairs), 1); }

// Gives `params` the arrays that its tiles need, and returns their size.
std::size_t carve_workspace(const Descriptor& descriptor, CUdeviceptr workspace, Params& params) {
  WorkspaceCarver carver(workspace);
  params.sums = carver.take<ExpertSums>(descriptor.experts);
  params.tile_counts = carver.take<unsigned short>((params.tiles - 1) * count_columns(descriptor));
  return carver.bytes();
}

class PlacementLauncher final : public Launcher {
 public:
  PlacementLauncher(const Descriptor& descriptor, const Tiles& tiles,
                    std::span<const Kernel> kernels)
      : descriptor_(descriptor), tiles_(tiles), count_(kernels[0]), place_(kernels[1]) {}

  void launch(const void* args, CUdeviceptr workspace, const Stream& stream) const override {
    Params params = params_of(*static_cast<const kiln_placement_args*>(args));
    params.tiles = tiles_for(params.pairs, tiles_.pairs());
    carve_workspace(descriptor_, workspace, params);
    const int counting_blocks =
        params.tiles - 1 + tiles_.sum_apart * ceil_div(descriptor_.experts, kSummedExperts);
    if (counting_blocks > 0) count_.launch(counting_blocks, &params, stream);
    place_.launch(params.tiles, &params, stream);
  }

 private:
  Descriptor descriptor_;
  Tiles tiles_;
  Kernel count_;
  Kernel place_;
};

class Placement final : public FamilyOperation<Descriptor, kiln_placement_args> {
 public:
  explicit Placement(const Json& json) : FamilyOperation(parse_descriptor(json)) {}

  [[nodiscard]] int template_version() const override { return 1; }

  [[nodiscard]] std::vector<Bucket> buckets() const override {
    return {{"p32768", {{"tokens", kTypicalPairs[kFewPairs] / parsed().top_k}}},
            {"large", {{"tokens", kTypicalPairs[kManyPairs] / parsed().top_k}}}};
  }

  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const override {
    return pairs_of(batch) <= kMostFewPairs ? kFewPairs : kManyPairs;
  }

  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& target) const override {
    std::vector<Config> configs;
    for (const Tiles& tiles : placement::candidates(parsed(), kTypicalPairs[bucket], target)) {
      configs.push_back(to_config(tiles));
    }
    return configs;
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& target) const override {
    return kernel_specs(parsed(), legal_tiles(parsed(), config, target));
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& target) const override {
    return std::make_unique<PlacementLauncher>(parsed(), legal_tiles(parsed(), config, target),
                                               loaded);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& limits,
                                            const Target& /*target*/) const override {
    Params params{.tiles = tiles_for(pairs_of(limits), kLeastThreads)};
    return carve_workspace(parsed(), 0, params);
  }

 private:
  [[nodiscard]] int pairs_of(const Limits& limits) const {
    const std::int64_t tokens =
        std::clamp<std::int64_t>(limits.max_tokens, 1, kMaxPairs / parsed().top_k);
    return static_cast<int>(tokens) * parsed().top_k;
  }
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<Placement>(descriptor);
}

}  // namespace kiln::placement
