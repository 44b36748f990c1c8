#include "ops/indexer/tiles.h"

#include <array>
#include <bit>

#include "indexer/params.h"
#include "ops/resources.h"
#include "ops/tile_fields.h"

namespace kiln::indexer {
namespace {

constexpr int kProductRows = 64;
constexpr int kPlanThreads = 512;
constexpr int kMostStages = 8;
// Their tiles fit in the shared memory that two blocks' stages leave.
constexpr int kPlannedTokens = 24;

constexpr std::array<TileField<Tiles>, 9> kTileFields = {{
    {"wgmma", &Tiles::wgmma, 0, 1},
    {"consumers", &Tiles::consumers, 1, 3},
    {"query_rows", &Tiles::query_rows, 16, 256},
    {"step_keys", &Tiles::step_keys, 32, 128},
    {"stages", &Tiles::stages, 2, kMostStages},
    {"blocks_per_sm", &Tiles::blocks_per_sm, 1, 4},
    {"take_turns", &Tiles::take_turns, 0, 1},
    {"read_once", &Tiles::read_once, 0, 1},
    {"planned_tokens", &Tiles::planned_tokens, 0, 32},
}};

// The rows that a token takes.
int padded_heads(const Descriptor& descriptor) {
  if (descriptor.by_block()) return descriptor.q_heads;
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(descriptor.q_heads)));
}

// Up to 8 heads, each of four lanes sums a token of its own.
int query_row_multiple(const Descriptor& descriptor) {
  if (descriptor.by_block()) return kProductRows;
  const int heads = padded_heads(descriptor);
  return heads > 8 ? heads : std::max(16, 4 * heads);
}

int threads(const Tiles& tiles) { return kWarpgroupThreads * (1 + tiles.consumers); }

int shared_bytes(const Descriptor& descriptor, const Tiles& tiles) {
  const int row_bytes = round_up(descriptor.row_bytes(), 128);
  const int stage_bytes = tiles.step_keys * (row_bytes + (descriptor.fp8() ? 4 : 0)) + 16;
  const auto plan_bytes = static_cast<int>(sizeof(Start) + tiles.planned_tokens * sizeof(Tile));
  return tiles.consumers * tiles.query_rows * row_bytes + tiles.stages * stage_bytes + plan_bytes;
}

// Null if there is none.
const char* flaw_of(const Descriptor& descriptor, const Tiles& tiles, const Target& target) {
  if (tiles.wgmma != 0 && target.arch != "sm_90a") return "wgmma needs sm_90a";
  if (tiles.query_rows % query_row_multiple(descriptor) != 0) {
    return "query_rows must hold whole tokens and whole products";
  }
  if (descriptor.by_block() ? tiles.step_keys != descriptor.sparse_block
                            : tiles.step_keys % kProductRows != 0) {
    return "step_keys must be sparse_block, or without that 64 or 128";
  }
  if (tiles.take_turns != 0 && tiles.consumers == 1) return "take_turns needs several consumers";

  const bool moves_registers = tiles.wgmma != 0 && tiles.consumers == 2 && tiles.blocks_per_sm == 1;
  const int registers =
      moves_registers ? 224 : kRegistersPerSm / (threads(tiles) * tiles.blocks_per_sm);
  const int products_and_weights =
      descriptor.by_block() ? tiles.step_keys / 2 : tiles.query_rows * 3 / 4;
  const int others = tiles.wgmma != 0 ? 32 : 72;  // mma.sync's operands pass through registers
  if (products_and_weights + others > registers) return "the products do not fit in registers";
  if (shared_bytes(descriptor, tiles) > shared_bytes_for_each(tiles.blocks_per_sm, target)) {
    return "the stages do not fit in shared memory";
  }
  return nullptr;
}

}  // namespace

Config to_config(const Tiles& tiles) { return config_of<Tiles>(tiles, kTileFields); }

Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target) {
  const auto tiles = tiles_of<Tiles>(config, kTileFields);
  refuse_flaw(flaw_of(descriptor, tiles, target));
  return tiles;
}

std::vector<KernelSpec> kernel_specs(const Descriptor& descriptor, const Tiles& tiles) {
  const std::vector<Constant> common = {
      {"kKeyTokens", descriptor.key_tokens},
      {"kOpenBlock", descriptor.open_block},
      {"kColumnKeys", descriptor.column_keys()},
      {"kStepKeys", tiles.step_keys},
      {"kTileTokens", tiles.query_rows / padded_heads(descriptor) * tiles.consumers}};
  const KernelSpec plan{.entry = "indexer_plan",
                        .template_path = "indexer/plan.cu",
                        .threads = kPlanThreads,
                        .constants = common};

  KernelSpec score{.entry = "indexer_score",
                   .template_path = "indexer/score.cu",
                   .element = descriptor.dtype,
                   .threads = threads(tiles),
                   .shared_bytes = shared_bytes(descriptor, tiles),
                   .constants = {{"kHeads", descriptor.q_heads},
                                 {"kPaddedHeads", padded_heads(descriptor)},
                                 {"kHeadDim", descriptor.head_dim},
                                 {"kPageSize", descriptor.page_size},
                                 {"kKvFormat", static_cast<int>(descriptor.kv_format)},
                                 {"kLocalBlocks", descriptor.local_blocks},
                                 {"kWgmma", tiles.wgmma != 0},
                                 {"kConsumers", tiles.consumers},
                                 {"kQueryRows", tiles.query_rows},
                                 {"kStages", tiles.stages},
                                 {"kBlocksPerSm", tiles.blocks_per_sm},
                                 {"kTakeTurns", tiles.take_turns != 0},
                                 {"kReadOnce", tiles.read_once != 0},
                                 {"kPlannedTokens", tiles.planned_tokens}}};
  score.constants.insert(score.constants.end(), common.begin(), common.end());
  if (tiles.wgmma != 0) {
    score.wgmma_shapes = {{.n = descriptor.by_block() ? tiles.step_keys : tiles.query_rows,
                           .e4m3 = descriptor.fp8()}};
  }
  return {plan, score};
}

std::vector<Tiles> candidates(const Descriptor& descriptor, int q_len, const Target& target) {
  std::vector<Tiles> options;
  // With the most stages that fit, up to those given.
  const auto add = [&](Tiles tiles) {
    if (descriptor.by_block()) tiles.step_keys = descriptor.sparse_block;
    for (; tiles.stages >= 2; --tiles.stages) {
      if (flaw_of(descriptor, tiles, target) != nullptr) continue;
      if (std::ranges::count(options, to_config(tiles), to_config) == 0) options.push_back(tiles);
      return;
    }
  };
  const int multiple = query_row_multiple(descriptor);
  const int rows = round_up(q_len * padded_heads(descriptor), multiple);
  for (const int wgmma : {1, 0}) {
    // A lane that has many tokens needs more registers to write them.
    const bool many_tokens = !descriptor.by_block() && descriptor.q_heads <= 8;
    const int most_rows = wgmma == 0 ? 64 : many_tokens ? 192 : 256;
    if (rows <= most_rows) {
      add({wgmma, 1, rows, 128, 4, 2, 0, 1, kPlannedTokens});
      add({wgmma, 1, rows, 64, kMostStages, 2, 0, 1, kPlannedTokens});
      add({wgmma, 1, rows, 128, 6, 1, 0, 1, kPlannedTokens});
    } else {
      if (wgmma != 0 && descriptor.by_block()) add({wgmma, 3, 128, 128, 4, 1, 1, 0});
      add({wgmma, 2, most_rows, 128, 4, 1, wgmma, 0});
      add({wgmma, 2, most_rows, 128, 4, 1, 0, 0});
      add({wgmma, 3, std::max(most_rows / 2, multiple), 128, 4, 1, wgmma, 0});
    }
  }
  return options;
}

}  // namespace kiln::indexer
