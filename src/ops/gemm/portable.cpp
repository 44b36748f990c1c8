#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>

#include "ops/gemm/backend.h"
#include "ops/gemm/portable_slab.h"
#include "ops/tile_fields.h"

namespace kiln::gemm {
namespace {

struct Tiles {
  int warps = 0;
  int warp_slabs = 0;
  int step_units = 0;
  int stages = 0;
  int blocks_per_sm = 0;

  [[nodiscard]] int slabs() const { return warps * warp_slabs; }
};

constexpr std::array<TileField<Tiles>, 5> kFields = {{
    {"warps", &Tiles::warps, 4, 8},
    {"warp_slabs", &Tiles::warp_slabs, 1, 2},
    {"step_units", &Tiles::step_units, 1, slab::kMostStepUnits},
    {"stages", &Tiles::stages, 2, 8},
    {"blocks_per_sm", &Tiles::blocks_per_sm, 1, 2},
}};

int weight_tiles(const Shape& shape, const Tiles& tiles) {
  return ceil_div(slab::count(shape), tiles.slabs());
}

int stage_bytes(const Shape& shape, int token_tile, const Tiles& tiles) {
  return tiles.slabs() * slab::step_bytes(shape, tiles.step_units) +
         token_tile * (tiles.step_units * slab::kUnitDepth * kElementBytes + 16);
}

std::string_view objection(const Shape& shape, int token_tile, const Tiles& tiles,
                           const Target& target) {
  if (!slab::serves(shape)) return "the weights' rows must be whole 16-byte chunks";
  if (token_tile < 8 || token_tile > 128 || token_tile % 8 != 0) {
    return "token_tile must be a multiple of 8, up to 128";
  }
  if (tiles.stages * stage_bytes(shape, token_tile, tiles) >
      shared_bytes_for_each(tiles.blocks_per_sm, target)) {
    return "the stages do not fit in shared memory";
  }
  constexpr int kAddressRegisters = 80;
  if (tiles.warp_slabs * (token_tile / 2 + 16) + kAddressRegisters >
      kRegistersPerSm / (tiles.blocks_per_sm * tiles.warps * 32)) {
    return "the accumulators do not fit in registers";
  }
  return {};
}

Config to_config(const Tiles& tiles) { return config_of<Tiles>(tiles, kFields); }

Tiles legal_tiles(const Shape& shape, int token_tile, const Config& config, const Target& target) {
  const auto tiles = tiles_of<Tiles>(config, kFields);
  const std::string_view reason = objection(shape, token_tile, tiles, target);
  if (!reason.empty()) fail(KILN_INVALID_ARGUMENT, "the config is illegal: {}", reason);
  return tiles;
}

// The rates are estimates, for one of an H100's SMs.
double cost_us(const Shape& shape, const Load& load, int token_tile, const Tiles& tiles) {
  constexpr double kSms = 132;
  constexpr double kFlopsPerUs = 2.1e6;
  constexpr double kSharedBusBytesPerUs = 19e3;
  constexpr double kOwnBusBytesPerUs = 35e3;
  constexpr double kFixedUs = 6;
  constexpr double kWideningRows = 16;  // as costly as this many more tokens

  const double token_tiles = std::ceil((load.rows + load.deviation) / token_tile);
  const double tile_rows = std::min<double>(token_tile, load.rows / token_tiles + 16);
  const double blocks = load.experts * token_tiles * weight_tiles(shape, tiles);
  const double waves = std::ceil(blocks / kSms);
  const double units =
      1.0 * tiles.slabs() * tiles.step_units * slab::steps(shape, tiles.step_units);

  // A warp with one slab reads the tokens from shared memory twice as often for each product.
  const double slowdown = (tiles.warp_slabs == 1 ? 1.3 : 1) * (tiles.stages == 2 ? 1.15 : 1) *
                          (tiles.warps * tiles.blocks_per_sm < 8 ? 1.3 : 1);
  const double multiply_us =
      waves * units * slab::kRows * slab::kUnitDepth * 2 * slowdown / kFlopsPerUs *
      (tile_rows + (shape.format == WeightFormat::kElement ? 0 : kWideningRows));
  const double stream_us =
      units * slab::unit_bytes(shape) *
      std::max(blocks / token_tiles / kSms / kSharedBusBytesPerUs, waves / kOwnBusBytesPerUs);
  return kFixedUs + std::max(multiply_us, stream_us) + 0.1 * std::min(multiply_us, stream_us);
}

class PortableLauncher final : public GemmLauncher {
 public:
  PortableLauncher(const Shape& shape, const Tiles& tiles, const Kernel& kernel, int sm_count)
      : shape_(shape), tiles_(tiles), kernel_(kernel), sm_count_(sm_count) {}

  void launch(const Call& call, const Stream& stream) const override {
    // Many blocks let the hardware balance uneven tiles; the cap bounds those that find no work.
    constexpr std::int64_t kMostBlocksPerSm = 32;
    const PortableParams params{.weights = slab::source(shape_, *call.weights),
                                .epilogue = epilogue_of(shape_, *call.weights),
                                .grouping = call.grouping,
                                .x = call.x,
                                .x_stride = call.x_stride,
                                .out = call.out,
                                .out_stride = call.out_stride};
    const std::int64_t blocks = std::min(call.most_token_tiles * weight_tiles(shape_, tiles_),
                                         kMostBlocksPerSm * sm_count_);
    kernel_.launch(static_cast<unsigned>(blocks), &params, stream);
  }

 private:
  Shape shape_;
  Tiles tiles_;
  Kernel kernel_;
  int sm_count_;
};

class PortableBackend final : public Backend {
 public:
  [[nodiscard]] std::vector<Option> options(const Shape& shape, const Load& load, int token_tile,
                                            const Target& target) const override {
    // Narrow tiles wait on memory, and take longer pieces of each row.
    const int wide_units = shape.format == WeightFormat::kElement ? 2 : 4;
    std::vector<Tiles> legal;
    for (const int step_units : {token_tile <= 32 ? wide_units : wide_units / 2, 1}) {
      for (const int warps : {4, 8}) {
        for (const int warp_slabs : {2, 1}) {
          for (const int blocks_per_sm : {2, 1}) {
            Tiles tiles{warps, warp_slabs, step_units, 0, blocks_per_sm};
            const int room = shared_bytes_for_each(blocks_per_sm, target);
            tiles.stages = std::clamp(room / stage_bytes(shape, token_tile, tiles), 2, 5);
            if (objection(shape, token_tile, tiles, target).empty()) legal.push_back(tiles);
          }
        }
      }
      if (step_units == 1) break;
    }
    const auto cost = [&](const Tiles& tiles) { return cost_us(shape, load, token_tile, tiles); };
    rank_by_cost(legal, cost, 4);
    std::vector<Option> ranked;
    ranked.reserve(legal.size());
    for (const Tiles& tiles : legal) {
      ranked.push_back({[tiles] { return to_config(tiles); }, cost(tiles)});
    }
    return ranked;
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Shape& shape, int token_tile,
                                                const Config& config,
                                                const Target& target) const override {
    const Tiles tiles = legal_tiles(shape, token_tile, config, target);
    std::vector<Constant> constants = slab::constants(shape, tiles.step_units);
    constants.insert(constants.end(), {{"kTokenTile", token_tile},
                                       {"kWarpSlabs", tiles.warp_slabs},
                                       {"kStages", tiles.stages},
                                       {"kBlocksPerSm", tiles.blocks_per_sm}});
    return {{.entry = "gemm_portable",
             .template_path = "gemm/portable.cu",
             .element = shape.dtype,
             .threads = tiles.warps * 32,
             .shared_bytes = tiles.stages * stage_bytes(shape, token_tile, tiles),
             .constants = std::move(constants),
             .generated = generated_files(shape)}};
  }

  [[nodiscard]] std::unique_ptr<GemmLauncher> launcher(const Shape& shape, int token_tile,
                                                       const Config& config,
                                                       std::span<const Kernel> loaded,
                                                       const Target& target) const override {
    return std::make_unique<PortableLauncher>(shape, legal_tiles(shape, token_tile, config, target),
                                              loaded.front(), target.sm_count);
  }

  [[nodiscard]] std::size_t scratch_bytes(const Shape& /*shape*/,
                                          std::int64_t /*x_rows*/) const override {
    return 0;
  }
};

}  // namespace

const Backend& portable_backend() {
  static const PortableBackend backend;
  return backend;
}

}  // namespace kiln::gemm
