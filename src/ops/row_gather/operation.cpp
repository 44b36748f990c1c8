#include "ops/row_gather/operation.h"

#include <array>

#include "ops/family_operation.h"
#include "ops/row_gather/arguments.h"
#include "ops/row_kernel.h"
#include "ops/tile_fields.h"

namespace kiln::row_gather {
namespace {

// None of them changes the result.
struct Tiles {
  int warps = 0;
  int loads = 0;    // of 16 bytes, that a thread has in flight
  int blocks = 0;   // at most; the other SMs are left to the layer that runs beside the gather
  int by_head = 0;  // 1: one head after another, so that fewer host pages are in use at once
};

constexpr std::array<TileField<Tiles>, 4> kTileFields = {{
    {"warps", &Tiles::warps, 1, 32},
    {"loads", &Tiles::loads, 1, 8},
    {"blocks", &Tiles::blocks, 1, 4096},
    {"by_head", &Tiles::by_head, 0, 1},
}};

Config to_config(const Tiles& tiles) { return config_of<Tiles>(tiles, kTileFields); }

int team_lanes(const Descriptor& descriptor) {
  return lanes_for_row(8 * descriptor.row_chunks(), 1);
}

// A warp finds at most 32 rows at a time, so the teams of a narrow row take fewer loads.
Tiles legal_tiles(const Descriptor& descriptor, const Config& config) {
  auto tiles = tiles_of<Tiles>(config, kTileFields);
  tiles.loads = std::min(tiles.loads, team_lanes(descriptor));
  return tiles;
}

class GatherLauncher final : public Launcher {
 public:
  GatherLauncher(const Descriptor& descriptor, const Tiles& tiles, const Kernel& kernel)
      : descriptor_(descriptor), tiles_(tiles), kernel_(kernel) {}

  void launch(const void* args, CUdeviceptr /*workspace*/, const Stream& stream) const override {
    const Params params = params_of(descriptor_, *static_cast<const kiln_row_gather_args*>(args));
    if (params.tokens == 0) return;
    const int lanes = team_lanes(descriptor_);
    const std::int64_t pieces =
        std::int64_t{params.tokens} * descriptor_.heads * ceil_div(descriptor_.row_chunks(), lanes);
    const auto blocks = ceil_div<std::int64_t>(pieces, tiles_.warps * tiles_.loads * (32 / lanes));
    kernel_.launch(std::min<std::int64_t>(blocks, tiles_.blocks), &params, stream);
  }

 private:
  Descriptor descriptor_;
  Tiles tiles_;
  Kernel kernel_;
};

class RowGather final : public FamilyOperation<Descriptor, kiln_row_gather_args> {
 public:
  explicit RowGather(const Json& json) : FamilyOperation(parse_descriptor(json)) {}

  [[nodiscard]] int template_version() const override { return 1; }

  [[nodiscard]] std::vector<Bucket> buckets() const override { return row_buckets(); }

  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const override {
    return row_bucket_for(batch);
  }

  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& /*target*/) const override {
    if (bucket == kFewTokens) return {to_config({8, 2, 64}), to_config({8, 4, 32})};
    return {to_config({8, 4, 32, 1}), to_config({8, 8, 16, 1})};
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& /*target*/) const override {
    const Tiles tiles = legal_tiles(parsed(), config);
    return {{.entry = "row_gather",
             .template_path = "row_gather/row_gather.cu",
             .element = parsed().dtype,
             .threads = 32 * tiles.warps,
             .constants = {{"kHeads", parsed().heads},
                           {"kHeadDim", parsed().head_dim},
                           {"kIsFp8", parsed().is_fp8()},
                           {"kNgram", parsed().ngram},
                           {"kTeamLanes", team_lanes(parsed())},
                           {"kLoads", tiles.loads},
                           {"kByHead", tiles.by_head != 0}}}};
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& /*target*/) const override {
    return std::make_unique<GatherLauncher>(parsed(), legal_tiles(parsed(), config),
                                            loaded.front());
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& /*limits*/,
                                            const Target& /*target*/) const override {
    return 0;
  }
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<RowGather>(descriptor);
}

}  // namespace kiln::row_gather
