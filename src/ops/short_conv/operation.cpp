#include <array>

#include "ops/families.h"
#include "ops/family_operation.h"
#include "ops/resources.h"
#include "ops/short_conv/arguments.h"
#include "ops/tile_fields.h"

namespace kiln::short_conv {
namespace {

// Neither changes the order of any sum, so every config gives the same bits.
struct Tiles {
  int warps = 0;        // each takes 256 channels
  int tile_tokens = 0;  // that one thread loads at once
};

constexpr std::array<TileField<Tiles>, 2> kTileFields = {{
    {"warps", &Tiles::warps, 1, 8},
    {"tile_tokens", &Tiles::tile_tokens, 1, 32},
}};

enum BucketIndex : std::uint8_t { kFewTokens, kManyTokens };

Config to_config(const Tiles& tiles) { return config_of<Tiles>(tiles, kTileFields); }

Tiles legal_tiles(const Config& config) { return tiles_of<Tiles>(config, kTileFields); }

class ConvLauncher final : public Launcher {
 public:
  ConvLauncher(const Kernel& kernel, int channels, const Tiles& tiles)
      : kernel_(kernel),
        blocks_across_(ceil_div(channels, 256 * tiles.warps)),
        tile_tokens_(tiles.tile_tokens) {}

  void launch(const void* args, CUdeviceptr /*workspace*/, const Stream& stream) const override {
    const Params params = params_of(*static_cast<const kiln_short_conv_args*>(args));
    const StateBatch& batch = params.batch;
    if (batch.tokens == 0 || batch.requests == 0) return;
    const int tiles = batch.q_starts != nullptr ? ceil_div(batch.tokens, tile_tokens_) : 0;
    kernel_.launch((batch.requests + tiles) * blocks_across_, &params, stream);
  }

 private:
  Kernel kernel_;
  int blocks_across_;
  int tile_tokens_;
};

class ShortConv final : public FamilyOperation<Descriptor, kiln_short_conv_args> {
 public:
  explicit ShortConv(const Json& json) : FamilyOperation(parse_descriptor(json)) {}

  [[nodiscard]] int template_version() const override { return 1; }

  [[nodiscard]] std::vector<Bucket> buckets() const override {
    const auto batch = [](int count, int q) {
      return Json{{"batch", Json::array({Json{{"count", count}, {"q", q}}})}};
    };
    return {{"t256", batch(64, 1)}, {"large", batch(4, 1024)}};
  }

  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const override {
    return batch.max_tokens <= 256 ? kFewTokens : kManyTokens;
  }

  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& /*target*/) const override {
    if (bucket == kFewTokens) return {to_config({2, 4}), to_config({1, 4}), to_config({4, 4})};
    return {to_config({2, 8}), to_config({1, 8}), to_config({4, 8}), to_config({2, 16})};
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& /*target*/) const override {
    const Tiles tiles = legal_tiles(config);
    return {{.entry = "short_conv",
             .template_path = "short_conv/short_conv.cu",
             .element = parsed().dtype,
             .threads = 32 * tiles.warps,
             .constants = {{"kChannels", parsed().channels},
                           {"kTaps", parsed().taps},
                           {"kSilu", parsed().silu},
                           {"kTileTokens", tiles.tile_tokens}}}};
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& /*target*/) const override {
    return std::make_unique<ConvLauncher>(loaded.front(), parsed().channels, legal_tiles(config));
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& /*limits*/,
                                            const Target& /*target*/) const override {
    return 0;
  }
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<ShortConv>(descriptor);
}

}  // namespace kiln::short_conv
