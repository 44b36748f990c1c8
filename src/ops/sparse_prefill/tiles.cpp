#include "ops/sparse_prefill/tiles.h"

#include <array>

#include "ops/row_kernel.h"
#include "ops/tile_fields.h"
#include "sparse_prefill/params.h"

namespace kiln::sparse_prefill {
namespace {

constexpr int kInvertThreads = 256;

constexpr std::array<TileField<Tiles>, 5> kTwoPhaseFields = {{
    {"wgmma", &Tiles::wgmma, 0, 1},
    {"warpgroups", &Tiles::warpgroups, 1, 4},
    {"blocks_per_sm", &Tiles::blocks_per_sm, 1, 4},
    {"item_choices", &Tiles::item_choices, 8, 512},
    {"parts_in_flight", &Tiles::parts_in_flight, 1, 16},
}};

constexpr std::array<TileField<Tiles>, 1> kSweepFields = {
    {{"step_keys", &Tiles::step_keys, 16, 32}}};

std::span<const TileField<Tiles>> tile_fields(const Descriptor& descriptor) {
  if (descriptor.two_phases()) return kTwoPhaseFields;
  return kSweepFields;
}

int threads(const Tiles& tiles) { return tiles.warpgroups * kWarpgroupThreads; }

int shared_bytes(const Descriptor& descriptor, const Tiles& tiles) {
  const int rows = 2 * descriptor.attention.sparse_block + 64 * tiles.warpgroups;
  return rows * descriptor.attention.head_dim * kElementBytes + 4 * tiles.item_choices + 4;
}

// Null if there is none.
const char* flaw_of(const Descriptor& descriptor, const Tiles& tiles, const Target& target) {
  if (!descriptor.two_phases()) {
    return tiles.step_keys % 16 != 0 ? "step_keys must be 16 or 32" : nullptr;
  }
  if (tiles.wgmma != 0 && target.arch != "sm_90a") return "wgmma needs sm_90a";
  if (tiles.warpgroups * tiles.blocks_per_sm > 4) return "an SM has registers for 4 warpgroups";
  if (tiles.item_choices > threads(tiles)) return "item_choices must not exceed the threads";
  if (shared_bytes(descriptor, tiles) > shared_bytes_for_each(tiles.blocks_per_sm, target)) {
    return "the blocks do not fit in shared memory";
  }
  return nullptr;
}

// What attention/request.cuh asks for, and the sizes.
std::vector<Constant> common_constants(const Descriptor& descriptor) {
  const attention::Descriptor& attention = descriptor.attention;
  return {{"kQFormat", 0},
          {"kKvFormat", 0},
          {"kCausal", true},
          {"kWindow", 0},
          {"kChunk", 0},
          {"kMaskCode", false},
          {"kScoreCode", false},
          {"kPageSize", attention.page_size},
          {"kKvHeads", attention.kv_heads},
          {"kGroup", attention.group()},
          {"kHeadDim", attention.head_dim},
          {"kSparseBlock", attention.sparse_block},
          {"kTopK", descriptor.top_k}};
}

}  // namespace

Config to_config(const Descriptor& descriptor, const Tiles& tiles) {
  Config config;
  write_tiles<Tiles>(tiles, tile_fields(descriptor), "", config);
  return config;
}

Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target) {
  const auto tiles = read_tiles<Tiles>(config, tile_fields(descriptor), "");
  refuse_unknown_fields(config, to_config(descriptor, tiles));
  refuse_flaw(flaw_of(descriptor, tiles, target));
  return tiles;
}

std::vector<KernelSpec> kernel_specs(const Descriptor& descriptor, const Tiles& tiles) {
  const auto spec = [&](const std::string& name, int block_threads, std::vector<Constant> own) {
    std::ranges::move(common_constants(descriptor), std::back_inserter(own));
    return KernelSpec{.entry = "sparse_prefill_" + name,
                      .template_path = "sparse_prefill/" + name + ".cu",
                      .element = descriptor.attention.dtype,
                      .threads = block_threads,
                      .constants = std::move(own)};
  };
  if (!descriptor.two_phases()) {
    KernelSpec sweep = spec("sweep", 32, {{"kStepKeys", tiles.step_keys}, {"kWgmma", false}});
    sweep.shared_bytes =
        kSweepTiles * tiles.step_keys * descriptor.attention.head_dim * kElementBytes;
    return {sweep};
  }
  const Constant item_choices{"kItemChoices", tiles.item_choices};
  KernelSpec attend =
      spec("attend", threads(tiles),
           {item_choices, {"kWgmma", tiles.wgmma != 0}, {"kBlocksPerSm", tiles.blocks_per_sm}});
  attend.shared_bytes = shared_bytes(descriptor, tiles);
  if (tiles.wgmma != 0) {
    attend.wgmma_shapes = {
        {.n = descriptor.attention.sparse_block, .a_in_registers = true},
        {.n = descriptor.attention.head_dim, .a_in_registers = true, .b_transposed = true}};
  }
  return {spec("invert", kInvertThreads, {item_choices}), attend,
          spec("merge", kRowKernelThreads, {{"kPartsInFlight", tiles.parts_in_flight}})};
}

std::vector<Tiles> candidates(const Descriptor& descriptor, const Target& target) {
  if (!descriptor.two_phases()) {
    // The widest heads leave neither the registers nor the shared memory for longer steps.
    if (descriptor.attention.head_dim > 128) return {{.step_keys = 16}};
    return {{.step_keys = 32}, {.step_keys = 16}};
  }
  // Enough rows to be worth their keys, and few enough for the last item to end soon.
  const int choices = std::clamp(2048 / descriptor.attention.group(), 8, 128);
  const int parts = std::min(descriptor.top_k, 8);
  std::vector<Tiles> options = {{1, 2, 2, choices, parts},
                                {1, 3, 1, choices, parts},
                                {0, 1, 2, choices, parts},
                                {0, 2, 1, choices, parts}};
  std::erase_if(options,
                [&](const Tiles& tiles) { return flaw_of(descriptor, tiles, target) != nullptr; });
  return options;
}

}  // namespace kiln::sparse_prefill
