#include "ops/moe/token_path.h"

#include <algorithm>
#include <array>
#include <optional>

#include "moe/token_params.h"
#include "ops/gemm/portable_slab.h"
#include "ops/moe/routing.h"
#include "ops/tile_fields.h"

namespace kiln::moe::token_path {
namespace {

namespace slab = gemm::slab;

constexpr int kTokensPerLaunch = 16;
constexpr int kMostStages = 16;

struct StreamTiles {
  int warps = 0;
  int step_units = 0;
  int stages = 0;
  int most_slabs = 0;  // of a block; a batch that needs more gets more blocks
};

struct Tiles {
  StreamTiles up;
  StreamTiles down;
  int lead_kb = 0;  // what a block of gate/up has left to multiply when down may start
};

constexpr std::array<TileField<StreamTiles>, 4> kStreamFields = {{
    {"warps", &StreamTiles::warps, 4, 16},
    {"step_units", &StreamTiles::step_units, 1, slab::kMostStepUnits},
    {"stages", &StreamTiles::stages, 1, kMostStages},
    {"most_slabs", &StreamTiles::most_slabs, 1, 32},
}};

constexpr std::array<TileField<Tiles>, 1> kOverlapFields = {{
    {"lead_kb", &Tiles::lead_kb, 0, 65536},
}};

// What one of the two kernels does for one token.
struct Half {
  gemm::Shape shape;
  bool is_down;
  int slabs;       // that its blocks share
  int input_rows;  // each of which every slab is multiplied by
};

Half up_half(const Descriptor& descriptor) {
  const gemm::Shape shape = descriptor.gate_up();
  return {shape, false, descriptor.slots() * slab::count(shape), 1};
}

Half down_half(const Descriptor& descriptor) {
  gemm::Shape shape = descriptor.down();
  shape.weighs_rows = !descriptor.weight_on_input;
  return {shape, true, slab::count(shape), descriptor.slots()};
}

bool serves(const Descriptor& descriptor) {
  return !descriptor.batch_invariant && slab::serves(descriptor.gate_up()) &&
         slab::serves(descriptor.down());
}

int round_bytes(const Half& half, const StreamTiles& tiles) {
  return tiles.warps * slab::step_bytes(half.shape, tiles.step_units);
}

// The template asserts that its layout fits.
int shared_bytes(const Half& half, const StreamTiles& tiles) {
  constexpr int kSlotTableBytes = 272;
  const int input_units =
      half.input_rows * slab::steps(half.shape, tiles.step_units) * tiles.step_units;
  const int input_bytes = input_units * slab::kUnitDepth * kElementBytes +
                          (half.shape.is_fp8() ? round_up(input_units * 4, 16) : 0);
  return tiles.stages * round_bytes(half, tiles) + input_bytes +
         tiles.warps * tiles.most_slabs * slab::kRows * 4 + kSlotTableBytes;
}

void require_legal(const Half& half, const StreamTiles& tiles, const Target& target) {
  const auto require = [](bool holds, const char* rule) {
    if (!holds) fail(KILN_INVALID_ARGUMENT, "the config is illegal: {}", rule);
  };
  require(tiles.warps % 4 == 0, "warps must be a multiple of 4");
  require(tiles.most_slabs <= 2 * tiles.warps, "most_slabs must not exceed twice the warps");
  require(shared_bytes(half, tiles) <= target.shared_bytes_per_block,
          "the stages do not fit in shared memory");
}

Config to_config(const Tiles& tiles) {
  Config config;
  write_tiles<StreamTiles>(tiles.up, kStreamFields, "up_", config);
  write_tiles<StreamTiles>(tiles.down, kStreamFields, "down_", config);
  write_tiles<Tiles>(tiles, kOverlapFields, "", config);
  return config;
}

Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target) {
  auto tiles = read_tiles<Tiles>(config, kOverlapFields, "");
  tiles.up = read_tiles<StreamTiles>(config, kStreamFields, "up_");
  tiles.down = read_tiles<StreamTiles>(config, kStreamFields, "down_");
  refuse_unknown_fields(config, to_config(tiles));
  if (!serves(descriptor)) {
    fail(KILN_INVALID_ARGUMENT,
         "the config is illegal: the token path is not batch-invariant, and needs weight rows of "
         "whole 16-byte chunks");
  }
  require_legal(up_half(descriptor), tiles.up, target);
  require_legal(down_half(descriptor), tiles.down, target);
  return tiles;
}

// How a candidate is derived from the descriptor.
struct Recipe {
  int up_warps;
  int down_warps;
  int up_ring_kb = 64;
  int lead_kb = 128;
};

// With as many stages as `room` bytes hold, or as the work fills. Empty if that is too few.
std::optional<StreamTiles> fit(const Half& half, int tokens, int warps, int round_kb, int room) {
  constexpr int kTypicalSms = 132;
  constexpr int kFewestSms = 108;  // of the data-centre GPUs
  const auto block_slabs = [&](int sms) {
    return std::min(ceil_div(half.slabs, sms / tokens), 2 * warps);
  };
  const auto rounds = [&](int units) {
    return ceil_div(block_slabs(kTypicalSms) * half.input_rows * slab::steps(half.shape, units),
                    warps);
  };

  StreamTiles tiles{warps, 1, 0, block_slabs(kFewestSms)};
  // Finding an item costs about as much as multiplying one unit.
  const auto cost = [&](int units) { return rounds(units) * (units + 1); };
  const int most_units =
      std::min(round_kb * 1024 / (warps * slab::unit_bytes(half.shape)), slab::kMostStepUnits);
  // An even count keeps FP8's pieces of a row whole cache lines.
  for (int units = 2; units <= most_units; units += half.shape.is_fp8() ? 2 : 1) {
    if (cost(units) <= cost(tiles.step_units)) tiles.step_units = units;
  }
  const int wanted = std::min(rounds(tiles.step_units), kMostStages);
  tiles.stages = std::min(wanted, (room - shared_bytes(half, tiles)) / round_bytes(half, tiles));
  if (tiles.stages < std::min(wanted, 2)) return std::nullopt;
  return tiles;
}

std::optional<Tiles> follow(const Recipe& recipe, const Descriptor& descriptor, int tokens,
                            const Target& target) {
  const Half up = up_half(descriptor);
  const Half down = down_half(descriptor);
  const int whole = target.shared_bytes_per_block;
  // GPUs with less shared memory also have less bandwidth for each SM.
  const int shrink = whole < 128 * 1024 ? 2 : 1;
  const int ring_kb = recipe.up_ring_kb / shrink;

  auto up_tiles = fit(up, tokens, recipe.up_warps, ring_kb / 2, whole);
  if (!up_tiles) return std::nullopt;
  const int ring_stages = (ring_kb * 1024 * 9 / 8) / round_bytes(up, *up_tiles);
  up_tiles->stages = std::min(up_tiles->stages, std::max(ring_stages, 2));

  const int beside_up = 2 * shared_bytes_for_each(2, target) - shared_bytes(up, *up_tiles);
  for (const int room : {has_dependent_launch(target) ? beside_up : whole, whole}) {
    for (const int warps : {recipe.down_warps, recipe.down_warps / 2}) {
      if (const auto down_tiles = fit(down, tokens, warps, 32 / shrink, room)) {
        return Tiles{*up_tiles, *down_tiles, recipe.lead_kb};
      }
    }
  }
  return std::nullopt;
}

// The two kernels share an SM, and a step of gate/up takes more registers than one of down.
int registers(const Half& half, const Tiles& tiles) {
  constexpr int kEachLane = kRegistersPerSm / 32;
  const int even = kEachLane / (tiles.up.warps + tiles.down.warps) / 8 * 8;
  const int down = std::min(tiles.up.warps < tiles.down.warps ? even - 8 : even, 128);
  const int up = (kEachLane - down * tiles.down.warps) / tiles.up.warps / 8 * 8;
  return half.is_down ? down : std::min(up, 128);
}

KernelSpec kernel_spec(const Descriptor& descriptor, const Half& half, const Tiles& tiles) {
  const StreamTiles& own = half.is_down ? tiles.down : tiles.up;
  const int lead_items = tiles.lead_kb * 1024 / slab::step_bytes(half.shape, own.step_units);
  std::vector<Constant> constants = slab::constants(half.shape, own.step_units);
  const std::vector<Constant> routing = routing_constants(descriptor);
  constants.insert(constants.end(), routing.begin(), routing.end());
  constants.insert(constants.end(), {{"kIsDown", half.is_down},
                                     {"kStages", own.stages},
                                     {"kMostSlabs", own.most_slabs},
                                     {"kRegisters", registers(half, tiles)},
                                     {"kLeadItems", half.is_down ? 0 : lead_items}});
  return {.entry = "moe_token",
          .template_path = "moe/token.cu",
          .element = descriptor.dtype,
          .threads = own.warps * 32,
          .shared_bytes = shared_bytes(half, own),
          .constants = std::move(constants),
          .generated = gemm::generated_files(half.shape)};
}

// Of one token, in elements.
std::int64_t activations_stride(const Descriptor& descriptor) {
  return std::int64_t{descriptor.slots()} * descriptor.intermediate;
}

class TokenLauncher final : public Launcher {
 public:
  TokenLauncher(const Descriptor& descriptor, const Tiles& tiles, std::span<const Kernel> loaded,
                int sm_count)
      : descriptor_(descriptor),
        up_{up_half(descriptor), tiles.up.most_slabs, loaded[0]},
        down_{down_half(descriptor), tiles.down.most_slabs, loaded[1]},
        sm_count_(sm_count) {}

  void launch(const void* untyped, CUdeviceptr workspace, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_moe_args*>(untyped);
    const std::int64_t tokens = args.x->shape[0];
    if (tokens == 0) return;
    const std::int64_t stride = activations_stride(descriptor_);
    auto* activations = WorkspaceCarver(workspace).take<unsigned short>(kTokensPerLaunch * stride);

    TokenParams up = params_of(up_, args, args.gate_up);
    up.input_stride = stride_of(*args.x, 0);
    up.output = activations;
    up.output_stride = stride;
    TokenParams down = params_of(down_, args, args.down);
    down.input = activations;
    down.input_stride = stride;
    down.output_stride = stride_of(*args.out, 0);

    for (std::int64_t first = 0; first < tokens; first += kTokensPerLaunch) {
      const int count = static_cast<int>(std::min<std::int64_t>(tokens - first, kTokensPerLaunch));
      up.first_token = down.first_token = static_cast<int>(first);
      up.input = address_of<const unsigned short>(*args.x) + first * up.input_stride;
      down.output = address_of<unsigned short>(*args.out) + first * down.output_stride;
      launch_half(up_, up, count, stream);
      launch_half(down_, down, count, stream);
    }
  }

 private:
  struct LoadedHalf {
    Half half;
    int most_slabs;
    Kernel kernel;
  };

  [[nodiscard]] TokenParams params_of(const LoadedHalf& loaded, const kiln_moe_args& args,
                                      const kiln_expert_weights& weights) const {
    TokenParams params{};
    params.route = route_params(descriptor_, args);
    params.weights = slab::source(loaded.half.shape, weights);
    params.epilogue = gemm::epilogue_of(loaded.half.shape, weights);
    return params;
  }

  // Every SM gets as many blocks as any other.
  void launch_half(const LoadedHalf& loaded, TokenParams params, int tokens,
                   const Stream& stream) const {
    const int fewest_blocks = ceil_div(loaded.half.slabs, loaded.most_slabs) * tokens;
    params.blocks_per_token = round_up(fewest_blocks, sm_count_) / tokens;
    params.blocks_reciprocal = (1ULL << kReciprocalBits) / params.blocks_per_token + 1;
    loaded.kernel.launch(params.blocks_per_token * tokens, &params, stream);
  }

  Descriptor descriptor_;
  LoadedHalf up_;
  LoadedHalf down_;
  int sm_count_;
};

}  // namespace

std::vector<Config> options(const Descriptor& descriptor, int tokens, const Target& target) {
  if (!serves(descriptor)) return {};
  // Ranking many experts takes more registers than 16 warps leave each thread.
  const int many = descriptor.routing.experts > 512 ? 8 : 16;
  // Widening 4-bit weights takes more warps to keep up with memory.
  const int up = descriptor.gate_up().is_packed() ? many : 8;
  // FP8 shards are the smallest layers, where down does best to start at once.
  const int lead_kb = descriptor.gate_up().is_fp8() ? 256 : 128;
  const Recipe recipes[] = {
      {.up_warps = up, .down_warps = many, .lead_kb = lead_kb},
      {.up_warps = up, .down_warps = many, .lead_kb = 64},
      {.up_warps = up, .down_warps = many, .lead_kb = 384 - lead_kb},
      {.up_warps = up == 8 ? many : 8, .down_warps = many},
      {.up_warps = up, .down_warps = many, .up_ring_kb = 96, .lead_kb = 160},
      {.up_warps = 8, .down_warps = many, .up_ring_kb = 40, .lead_kb = lead_kb},
      {.up_warps = 8, .down_warps = 8}};
  std::vector<Config> configs;
  for (const Recipe& recipe : recipes) {
    const auto tiles = follow(recipe, descriptor, std::clamp(tokens, 1, kTokensPerLaunch), target);
    if (!tiles) continue;
    Config config = to_config(*tiles);
    if (std::ranges::find(configs, config) == configs.end()) configs.push_back(std::move(config));
  }
  return configs;
}

std::vector<KernelSpec> kernels(const Descriptor& descriptor, const Config& config,
                                const Target& target) {
  const Tiles tiles = legal_tiles(descriptor, config, target);
  return {kernel_spec(descriptor, up_half(descriptor), tiles),
          kernel_spec(descriptor, down_half(descriptor), tiles)};
}

std::unique_ptr<Launcher> launcher(const Descriptor& descriptor, const Config& config,
                                   std::span<const Kernel> loaded, const Target& target) {
  return std::make_unique<TokenLauncher>(descriptor, legal_tiles(descriptor, config, target),
                                         loaded, target.sm_count);
}

std::size_t workspace_bytes(const Descriptor& descriptor) {
  WorkspaceCarver carver(0);
  carver.take<unsigned short>(kTokensPerLaunch * activations_stride(descriptor));
  return carver.bytes();
}

}  // namespace kiln::moe::token_path
