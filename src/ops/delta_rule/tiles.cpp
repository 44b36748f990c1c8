#include "ops/delta_rule/tiles.h"

#include <array>
#include <bit>

#include "ops/resources.h"
#include "ops/tile_fields.h"

namespace kiln::delta_rule {
namespace {

constexpr int kMostStages = StageLayout::kBarrierBytes / 16;

constexpr std::array<TileField<Tiles>, 9> kFields = {{
    {"step_threads", &Tiles::step_threads, 128, 32 * kMostStepPieces},
    {"step_blocks", &Tiles::step_blocks, 1, 8},
    {"step_splits", &Tiles::step_splits, 1, 4},
    {"step_bulk", &Tiles::step_bulk, 0, 1},
    {"stages", &Tiles::stages, 3, kMostStages},
    {"unroll", &Tiles::unroll, 1, 8},
    {"wide_blocks", &Tiles::wide_blocks, 1, 4},
    {"wide_team", &Tiles::wide_team, 0, 1},
    {"wide_stages", &Tiles::wide_stages, 3, kMostStages},
}};

constexpr int kMostMeetingParties = 1024;  // see common/meeting.cuh
constexpr int kPlanThreads = 256;
constexpr int kLeastThreadsPerSm = 1536;  // of sm_86, sm_89 and sm_120

// One of the two chunk kernels.
struct ChunkShape {
  int value_splits = 1;
  int team_blocks = 1;
  int stages = 0;
};

ChunkShape wide_shape(const Tiles& tiles) {
  const bool is_team = tiles.wide_team != 0;
  return {.value_splits = is_team ? 1 : tiles.wide_blocks,
          .team_blocks = is_team ? tiles.wide_blocks : 1,
          .stages = tiles.wide_stages};
}

// As Shared of step.cu, which asserts it.
int step_shared_bytes(const Descriptor& descriptor, const Tiles& tiles) {
  const int columns = descriptor.value_dim / tiles.step_splits;
  const int token = 3 * (descriptor.head_dim + columns) + 4;
  const int floats = columns * descriptor.head_dim + (1 + descriptor.draft_tokens) * token +
                     descriptor.draft_tokens * descriptor.head_channels();
  return 4 * floats + 8 * kMostStepPieces;
}

std::vector<Constant> constants(const Descriptor& descriptor,
                                std::initializer_list<Constant> more) {
  std::vector<Constant> all = {{"kHeads", descriptor.heads},
                               {"kValueHeads", descriptor.value_heads},
                               {"kHeadDim", descriptor.head_dim},
                               {"kValueDim", descriptor.value_dim},
                               {"kHeadDecay", descriptor.head_decay},
                               {"kBoundedGate", descriptor.gate_bound > 0},
                               {"kFloatState", descriptor.float_state},
                               {"kConvTaps", descriptor.conv_taps},
                               {"kOutNorm", int{descriptor.out_norm}},
                               {"kDraftTokens", descriptor.draft_tokens}};
  all.insert(all.end(), more);
  return all;
}

bool is_power_of_two(int value) { return std::has_single_bit(static_cast<unsigned>(value)); }

KernelSpec chunk_spec(const Descriptor& descriptor, const Tiles& tiles, const ChunkShape& shape,
                      const Target& target) {
  const StageLayout layout{descriptor.head_dim, descriptor.value_dim / shape.value_splits};
  const int warps = state_warps(layout.columns) + shape.stages;
  const bool is_team = shape.team_blocks > 1;
  // Helping blocks have no state warps, so all their warps can have stages.
  const int all_stages =
      is_team ? std::min(warps, most_stages(descriptor, layout.columns, target)) : shape.stages;
  return {.entry = is_team ? "delta_rule_chunk_team" : "delta_rule_chunk",
          .template_path = is_team ? "delta_rule/chunk_team.cu" : "delta_rule/chunk.cu",
          .element = descriptor.dtype,
          .threads = 32 * warps,
          .shared_bytes = layout.first_stage(descriptor.conv_taps) + all_stages * layout.bytes(),
          .constants = constants(descriptor, {{"kShallowGate", descriptor.has_shallow_gate()},
                                              {"kValueSplits", shape.value_splits},
                                              {"kTeamBlocks", shape.team_blocks},
                                              {"kStages", shape.stages},
                                              {"kAllStages", all_stages},
                                              {"kUnroll", tiles.unroll}})};
}

std::string flaw_of(const Descriptor& descriptor, const ChunkShape& shape, const Target& target) {
  if (!is_power_of_two(shape.value_splits)) return "the value channels do not split in three";
  if (descriptor.out_norm != kNoNorm && shape.value_splits > 1) {
    return "an output norm needs whole rows, so wide_team or wide_blocks must be 1";
  }
  if (shape.team_blocks > 1 && !has_teams(target)) return "wide_team needs sm_90a";
  const int columns = descriptor.value_dim / shape.value_splits;
  if (descriptor.conv_taps > 0 &&
      descriptor.value_heads / descriptor.heads * shape.value_splits > kMostMeetingParties) {
    return fmt::format("over {} blocks would share one head's conv_state", kMostMeetingParties);
  }
  if (const int most = most_stages(descriptor, columns, target); shape.stages > most) {
    return fmt::format("shared memory holds {} stages, not {}", most, shape.stages);
  }
  return "";
}

std::string flaw_of_steps(const Descriptor& descriptor, const Tiles& tiles, const Target& target) {
  if (!is_power_of_two(tiles.step_threads) || !is_power_of_two(tiles.step_splits)) {
    return "step_threads and step_splits must be powers of two";
  }
  if (tiles.step_splits > 1 && !descriptor.is_bare()) {
    return "step_splits must be 1 with a convolution, an output norm or drafts";
  }
  if (8 * tiles.step_threads * tiles.step_splits > descriptor.head_dim * descriptor.value_dim) {
    return "each of step_threads needs 8 values of the state";
  }
  if (tiles.step_threads * tiles.step_blocks > kLeastThreadsPerSm) {
    return fmt::format("step_threads * step_blocks exceeds {}", kLeastThreadsPerSm);
  }
  if (tiles.step_bulk != 0 && !has_bulk_copies(target)) return "step_bulk needs sm_90a";
  return "";
}

}  // namespace

int most_stages(const Descriptor& descriptor, int columns, const Target& target) {
  const StageLayout layout{descriptor.head_dim, columns};
  const int bytes = target.shared_bytes_per_block - layout.first_stage(descriptor.conv_taps);
  return std::min(bytes / layout.bytes(), kMostStages);
}

Config to_config(const Tiles& tiles) { return config_of<Tiles>(tiles, kFields); }

std::string flaw_of(const Descriptor& descriptor, const Tiles& tiles, const Target& target) {
  if (!is_power_of_two(tiles.unroll)) return "unroll must be a power of two";
  if (std::string flaw = flaw_of_steps(descriptor, tiles, target); !flaw.empty()) return flaw;
  const std::string flaw = flaw_of(descriptor, ChunkShape{.stages = tiles.stages}, target);
  return flaw.empty() && tiles.wide_blocks > 1 ? flaw_of(descriptor, wide_shape(tiles), target)
                                               : flaw;
}

Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target) {
  const auto tiles = tiles_of<Tiles>(config, kFields);
  if (const std::string flaw = flaw_of(descriptor, tiles, target); !flaw.empty()) {
    fail(KILN_INVALID_ARGUMENT, "the config is illegal: {}", flaw);
  }
  return tiles;
}

std::vector<KernelSpec> kernel_specs(const Descriptor& descriptor, const Tiles& tiles,
                                     const Target& target) {
  std::vector<KernelSpec> specs = {
      {.entry = "delta_rule_plan",
       .template_path = "delta_rule/plan.cu",
       .threads = kPlanThreads,
       .constants = {{"kDraftTokens", descriptor.draft_tokens}}},
      {.entry = "delta_rule_step",
       .template_path = "delta_rule/step.cu",
       .element = descriptor.dtype,
       .threads = tiles.step_threads,
       .shared_bytes = step_shared_bytes(descriptor, tiles),
       .constants = constants(descriptor, {{"kBlocksPerSm", tiles.step_blocks},
                                           {"kValueSplits", tiles.step_splits},
                                           {"kBulkCopies", tiles.step_bulk != 0}})},
      chunk_spec(descriptor, tiles, {.stages = tiles.stages}, target)};
  if (tiles.wide_blocks > 1)
    specs.push_back(chunk_spec(descriptor, tiles, wide_shape(tiles), target));
  return specs;
}

}  // namespace kiln::delta_rule
