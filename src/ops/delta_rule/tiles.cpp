#include "ops/delta_rule/tiles.h"

#include <array>
#include <bit>

#include "ops/resources.h"
#include "ops/tile_fields.h"

namespace kiln::delta_rule {
namespace {

constexpr std::array<TileField<Tiles>, 6> kFields = {{
    {"step_threads", &Tiles::step_threads, 128, 1024},
    {"step_blocks", &Tiles::step_blocks, 1, 8},
    {"value_splits", &Tiles::value_splits, 1, 4},
    {"stages", &Tiles::stages, 2, 16},
    {"unroll", &Tiles::unroll, 1, 8},
    {"prefetch", &Tiles::prefetch, 0, 1},
}};

constexpr int kPlanThreads = 256;
constexpr int kStateWarpColumns = 16;
constexpr int kLeastThreadsPerSm = 1536;  // of sm_86, sm_89 and sm_120

// Up to here, exp(-G) over a chunk stays within a float's range, and exp(G) above its subnormals.
constexpr double kShallowGateBound = 80.0 / kChunkTokens;

int chunk_shared_bytes(const Descriptor& descriptor, const Tiles& tiles) {
  const StageLayout layout{descriptor.head_dim, descriptor.value_dim / tiles.value_splits};
  return layout.first_stage(descriptor.conv_taps) + tiles.stages * layout.bytes();
}

// For each token that it takes at once: q, k and v, the decays, the output and beta.
int step_shared_bytes(const Descriptor& descriptor) {
  const int floats = descriptor.head_channels() + descriptor.head_dim + descriptor.value_dim + 4;
  return (1 + descriptor.draft_tokens) * floats * static_cast<int>(sizeof(float));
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

}  // namespace

Config to_config(const Tiles& tiles) {
  Config config;
  write_tiles<Tiles>(tiles, kFields, "", config);
  return config;
}

std::string flaw_of(const Descriptor& descriptor, const Tiles& tiles, const Target& target) {
  if (!is_power_of_two(tiles.step_threads) || !is_power_of_two(tiles.value_splits) ||
      !is_power_of_two(tiles.unroll)) {
    return "step_threads, value_splits and unroll must be powers of two";
  }
  if (tiles.step_threads > 8 * descriptor.value_dim) return "step_threads exceeds 8 * value_dim";
  if (tiles.step_threads * tiles.step_blocks > kLeastThreadsPerSm) {
    return fmt::format("step_threads * step_blocks exceeds {}", kLeastThreadsPerSm);
  }
  if (descriptor.out_norm != kNoNorm && tiles.value_splits > 1) {
    return "an output norm needs whole rows, so value_splits must be 1";
  }
  if (const int bytes = chunk_shared_bytes(descriptor, tiles);
      bytes > target.shared_bytes_per_block) {
    return fmt::format("the stages take {} bytes of shared memory, and a block has {}", bytes,
                       target.shared_bytes_per_block);
  }
  return "";
}

Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target) {
  const auto tiles = read_tiles<Tiles>(config, kFields, "");
  refuse_unknown_fields(config, to_config(tiles));
  if (const std::string flaw = flaw_of(descriptor, tiles, target); !flaw.empty()) {
    fail(KILN_INVALID_ARGUMENT, "the config is illegal: {}", flaw);
  }
  return tiles;
}

std::vector<KernelSpec> kernel_specs(const Descriptor& descriptor, const Tiles& tiles) {
  const int state_warps = descriptor.value_dim / tiles.value_splits / kStateWarpColumns;
  const bool shallow = descriptor.gate_bound > 0 && descriptor.gate_bound <= kShallowGateBound;
  return {{.entry = "delta_rule_plan",
           .template_path = "delta_rule/plan.cu",
           .threads = kPlanThreads,
           .constants = {{"kDraftTokens", descriptor.draft_tokens}}},
          {.entry = "delta_rule_chunk",
           .template_path = "delta_rule/chunk.cu",
           .element = descriptor.dtype,
           .threads = 32 * (state_warps + tiles.stages),
           .shared_bytes = chunk_shared_bytes(descriptor, tiles),
           .constants = constants(descriptor, {{"kShallowGate", shallow},
                                               {"kValueSplits", tiles.value_splits},
                                               {"kStages", tiles.stages},
                                               {"kUnroll", tiles.unroll},
                                               {"kPrefetch", tiles.prefetch != 0}})},
          {.entry = "delta_rule_step",
           .template_path = "delta_rule/step.cu",
           .element = descriptor.dtype,
           .threads = tiles.step_threads,
           .shared_bytes = step_shared_bytes(descriptor),
           .constants = constants(descriptor, {{"kBlocksPerSm", tiles.step_blocks}})}};
}

}  // namespace kiln::delta_rule
