#include <array>

#include "ops/families.h"
#include "ops/moe/routing.h"
#include "ops/resources.h"
#include "ops/route/arguments.h"
#include "ops/route/descriptor.h"
#include "ops/tile_fields.h"

namespace kiln::route {
namespace {

struct Tiles {
  int warps = 0;  // of a block; each routes one token
};

constexpr std::array<TileField<Tiles>, 1> kTileFields = {{{"warps", &Tiles::warps, 1, 8}}};

Config to_config(const Tiles& tiles) { return config_of<Tiles>(tiles, kTileFields); }

class RouteLauncher final : public Launcher {
 public:
  RouteLauncher(const moe::Routing& routing, const Kernel& kernel)
      : routing_(routing), kernel_(kernel) {}

  void launch(const void* untyped, CUdeviceptr /*workspace*/, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_route_args*>(untyped);
    const std::int64_t tokens = args.router_logits->shape[0];
    if (tokens == 0) return;
    const moe::TopKParams params{moe::route_params(routing_, args), static_cast<int>(tokens)};
    kernel_.launch(ceil_div<std::int64_t>(tokens, kernel_.threads / 32), &params, stream);
  }

 private:
  moe::Routing routing_;
  Kernel kernel_;
};

class Route final : public Operation {
 public:
  explicit Route(const Json& json)
      : routing_(parse_descriptor(json)), canonical_(canonical_json(routing_)) {}

  [[nodiscard]] const Json& descriptor() const override { return canonical_; }

  [[nodiscard]] int template_version() const override { return 1; }

  [[nodiscard]] std::vector<Bucket> buckets() const override {
    return {{"all", {{"tokens", 128}}}};
  }

  [[nodiscard]] std::vector<Config> candidates(std::size_t /*bucket*/,
                                               const Target& /*target*/) const override {
    // Four warps have a scheduler each.
    return {to_config({4}), to_config({2})};
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& /*target*/) const override {
    const auto tiles = tiles_of<Tiles>(config, kTileFields);
    return {{.entry = "moe_top_k",
             .template_path = "moe/top_k.cu",
             .threads = tiles.warps * 32,
             .constants = moe::routing_constants(routing_, routing_.experts, 0)}};
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& /*config*/,
                                                   std::span<const Kernel> loaded,
                                                   const Target& /*target*/) const override {
    return std::make_unique<RouteLauncher>(routing_, loaded.front());
  }

  [[nodiscard]] Limits validate(const void* args, int device) const override {
    return validate_arguments(routing_, *static_cast<const kiln_route_args*>(args), device);
  }

  [[nodiscard]] std::size_t bucket_for(const Limits& /*batch*/) const override { return 0; }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& /*limits*/,
                                            const Target& /*target*/) const override {
    return 0;
  }

 private:
  moe::Routing routing_;
  Json canonical_;
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<Route>(descriptor);
}

}  // namespace kiln::route
