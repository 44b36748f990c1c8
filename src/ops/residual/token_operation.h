#pragma once

#include <algorithm>
#include <utility>

#include "ops/family_operation.h"
#include "ops/residual/common.h"
#include "ops/tile_fields.h"

namespace kiln::residual {

// The part of an Operation that is the same for all residual families, which see only legal Tiles
// and never a Config.
template <typename Descriptor, typename Args, typename Tiles>
class TokenOperation : public FamilyOperation<Descriptor, Args> {
 public:
  TokenOperation(const Descriptor& parsed, std::span<const TileField<Tiles>> fields)
      : FamilyOperation<Descriptor, Args>(parsed), fields_(fields) {}

  [[nodiscard]] std::vector<Bucket> buckets() const final { return token_buckets(); }

  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const final {
    return token_bucket_for(batch);
  }

  // At small sizes, several guesses come to the same config.
  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& target) const final {
    std::vector<Config> distinct;
    for (const Tiles& tiles : guesses(static_cast<TokenBucket>(bucket), target)) {
      if (flaw_of(tiles, target) != nullptr) continue;
      Config config = config_of<Tiles>(tiles, fields_);
      if (std::ranges::count(distinct, config) == 0) distinct.push_back(std::move(config));
    }
    return distinct;
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& target) const final {
    return kernels_for(legal_tiles(config, target), target);
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& target) const final {
    return launcher_for(legal_tiles(config, target), loaded, target);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& /*limits*/,
                                            const Target& /*target*/) const override {
    return 0;
  }

 private:
  // Best first. Those with a flaw are dropped, and one must have none.
  [[nodiscard]] virtual std::vector<Tiles> guesses(TokenBucket bucket,
                                                   const Target& target) const = 0;

  // Null if the tiles are legal.
  [[nodiscard]] virtual const char* flaw_of(const Tiles& tiles, const Target& target) const = 0;

  [[nodiscard]] virtual std::vector<KernelSpec> kernels_for(const Tiles& tiles,
                                                            const Target& target) const = 0;

  [[nodiscard]] virtual std::unique_ptr<Launcher> launcher_for(const Tiles& tiles,
                                                               std::span<const Kernel> loaded,
                                                               const Target& target) const = 0;

  [[nodiscard]] Tiles legal_tiles(const Config& config, const Target& target) const {
    const auto tiles = tiles_of<Tiles>(config, fields_);
    refuse_flaw(flaw_of(tiles, target));
    return tiles;
  }

  std::span<const TileField<Tiles>> fields_;
};

}  // namespace kiln::residual
