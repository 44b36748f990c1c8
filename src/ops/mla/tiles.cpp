#include "ops/mla/tiles.h"

#include <array>
#include <numeric>

#include "mla/params.h"
#include "ops/resources.h"
#include "ops/tile_fields.h"

namespace kiln::mla {
namespace {

constexpr std::array<TileField<Tiles>, 8> kFields = {{
    {"wgmma", &Tiles::wgmma, 0, 1},
    {"team_blocks", &Tiles::team_blocks, 1, 16},
    {"portable_rows", &Tiles::portable_rows, 16, 32},
    {"portable_keys", &Tiles::portable_keys, 32, 64},
    {"portable_stages", &Tiles::portable_stages, 2, 6},
    {"multicast", &Tiles::multicast, 0, 1},
    {"evict_first", &Tiles::evict_first, 0, 1},
    {"hand_over_step", &Tiles::hand_over_step, 0, 30},
}};

// Of a stage, for each key: its values, then its rope part or its probabilities.
constexpr int kHopperKeyBytes = (kValueDim + kRopeDim) * kElementBytes;
constexpr int kHopperStages = 3;
constexpr int kInvariantPortableKeys = 32;

// Room for barriers, row statistics and the schedule. The templates assert that their layouts fit.
constexpr int kBookkeepingBytes = 1024;

int shared_bytes(const Descriptor& descriptor, const Tiles& tiles) {
  if (tiles.wgmma != 0) {
    constexpr int kSpareQueryDims = kRopeDim + 16;
    return kHopperTile * (kHopperStages * kHopperKeyBytes + kSpareQueryDims * kElementBytes) +
           kBookkeepingBytes;
  }
  constexpr int kScoreBytes = 4 * sizeof(float) + kElementBytes;  // four slices, a probability
  const int key_bytes = (descriptor.latent_dim + kRopeDim) * kElementBytes;
  return tiles.portable_stages * tiles.portable_keys * key_bytes +
         tiles.portable_rows * (tiles.portable_keys + 8) * kScoreBytes + kBookkeepingBytes;
}

// Where batch invariance cuts the keys. A fold moves all of a block's sums through L2, so pieces
// grow with the heads. The portable kernel has few rows in a block, whatever the heads.
int piece_keys(const Descriptor& descriptor, const Tiles& tiles) {
  if (!descriptor.batch_invariant) return 0;
  if (tiles.wgmma == 0 || descriptor.q_heads <= 16) return 512;
  return descriptor.q_heads <= 32 ? 1024 : 2048;
}

// Those of the attention and the merge kernel alike, then `more`.
std::vector<Constant> row_constants(const Descriptor& descriptor,
                                    std::initializer_list<Constant> more) {
  std::vector<Constant> constants = {{"kHeads", descriptor.q_heads},
                                     {"kLatentDim", descriptor.latent_dim},
                                     {"kSinks", descriptor.sinks},
                                     {"kFp8Out", descriptor.fp8_out()},
                                     {"kInvariant", descriptor.batch_invariant}};
  constants.insert(constants.end(), more);
  return constants;
}

std::vector<Constant> attend_constants(const Descriptor& descriptor, const Tiles& tiles,
                                       const Target& target, std::initializer_list<Constant> more) {
  std::vector<Constant> constants =
      row_constants(descriptor, {{"kPageKeys", std::max(descriptor.page_size, 1)},
                                 {"kCausal", descriptor.causal},
                                 {"kTopK", descriptor.top_k},
                                 {"kTopKLens", descriptor.top_k_lens},
                                 {"kExtraTopK", descriptor.extra_top_k},
                                 {"kExtraPageKeys", std::max(descriptor.extra_page_size, 1)},
                                 {"kQNorm", descriptor.q_norm},
                                 {"kRotateQ", descriptor.rotate_q},
                                 {"kUnrotateOut", descriptor.unrotate_out},
                                 {"kKvFormat", static_cast<int>(descriptor.kv_format)},
                                 {"kGroupScales", descriptor.group_scales},
                                 {"kPieceKeys", piece_keys(descriptor, tiles)},
                                 {"kPoolRows", pool_rows(descriptor, tiles.rows())},
                                 {"kBoxKeys", box_keys(descriptor, tiles, target)},
                                 {"kRows", tiles.rows()}});
  constants.insert(constants.end(), more);
  return constants;
}

KernelSpec hopper_spec(const Descriptor& descriptor, const Tiles& tiles, const Target& target) {
  const std::string name = tiles.paired() ? "hopper_multicast" : "hopper";
  return {.entry = "mla_" + name,
          .template_path = "mla/" + name + ".cu",
          .element = descriptor.dtype,
          .threads = 3 * kWarpgroupThreads,
          .shared_bytes = shared_bytes(descriptor, tiles),
          .constants = attend_constants(descriptor, tiles, target,
                                        {{"kKeys", kHopperTile},
                                         {"kStages", kHopperStages},
                                         {"kMulticast", tiles.paired()},
                                         {"kHandOverStep", tiles.hand_over_step}}),
          .wgmma_shapes = {{.n = kHopperTile},
                           {.n = kHopperTile, .a_in_registers = true},
                           {.n = kValueDim / 2, .b_transposed = true}}};
}

KernelSpec portable_spec(const Descriptor& descriptor, const Tiles& tiles, const Target& target) {
  return {.entry = "mla_portable",
          .template_path = "mla/portable.cu",
          .element = descriptor.dtype,
          .threads = 256,
          .shared_bytes = shared_bytes(descriptor, tiles),
          .constants = attend_constants(
              descriptor, tiles, target,
              {{"kKeys", tiles.portable_keys}, {"kStages", tiles.portable_stages}})};
}

KernelSpec merge_spec(const Descriptor& descriptor) {
  constexpr int kThreads = 256;
  constexpr int kHandedFloats = 10;  // by a thread: eight sums, a maximum and a denominator
  return {.entry = "mla_merge",
          .template_path = "mla/merge.cu",
          .element = descriptor.dtype,
          .threads = kThreads,
          .shared_bytes =
              descriptor.batch_invariant ? 0 : kThreads * kHandedFloats * int{sizeof(float)},
          .constants = row_constants(descriptor, {})};
}

std::string_view hopper_objection(const Descriptor& descriptor, const Tiles& tiles,
                                  const Target& target) {
  if (target.arch != "sm_90a") return "wgmma needs an sm_90a GPU";
  if (tiles.paired() && !suits_tma(descriptor)) {
    return "multicast needs a dense 16-bit cache whose page_size is a multiple of 8";
  }
  if (tiles.paired() && tiles.team_blocks < 2) return "multicast needs team_blocks of 2 or more";
  return {};
}

std::string_view portable_objection(const Descriptor& descriptor, const Tiles& tiles,
                                    const Target& target) {
  if (tiles.portable_rows % 16 != 0) return "portable_rows must be 16 or 32";
  if (tiles.portable_keys % 32 != 0) return "portable_keys must be 32 or 64";
  if (!descriptor.batch_invariant) return {};
  // Another kernel or key tile would round differently.
  if (target.arch == "sm_90a") return "batch_invariant needs wgmma on an sm_90a GPU";
  if (tiles.portable_keys != kInvariantPortableKeys) {
    return "batch_invariant needs portable_keys of 32";
  }
  return {};
}

}  // namespace

bool suits_tma(const Descriptor& descriptor) {
  constexpr int kSwizzleRows = 8;
  return !descriptor.sparse() && descriptor.kv_format == Format::kElement &&
         descriptor.page_size % kSwizzleRows == 0;
}

int box_keys(const Descriptor& descriptor, const Tiles& tiles, const Target& target) {
  constexpr int kPortablePassKeys = 32;
  if (!suits_tma(descriptor) || target.arch != "sm_90a") return 0;
  return std::gcd(descriptor.page_size, tiles.wgmma != 0 ? kHopperTile : kPortablePassKeys);
}

int pool_rows(const Descriptor& descriptor, int block_rows) {
  constexpr int kInvariantPoolRows = 512;
  return descriptor.batch_invariant ? kInvariantPoolRows : block_rows;
}

std::string_view objection(const Descriptor& descriptor, const Tiles& tiles, const Target& target) {
  const std::string_view reason = tiles.wgmma != 0 ? hopper_objection(descriptor, tiles, target)
                                                   : portable_objection(descriptor, tiles, target);
  if (reason.empty() && shared_bytes(descriptor, tiles) > target.shared_bytes_per_block) {
    return "the stages do not fit in shared memory";
  }
  return reason;
}

Config to_config(const Tiles& tiles) { return config_of<Tiles>(tiles, kFields); }

Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target) {
  const Tiles tiles = tiles_of<Tiles>(config, kFields);
  const std::string_view reason = objection(descriptor, tiles, target);
  if (!reason.empty()) fail(KILN_INVALID_ARGUMENT, "the config is illegal: {}", reason);
  return tiles;
}

std::vector<KernelSpec> kernel_specs(const Descriptor& descriptor, const Tiles& tiles,
                                     const Target& target) {
  return {tiles.wgmma != 0 ? hopper_spec(descriptor, tiles, target)
                           : portable_spec(descriptor, tiles, target),
          merge_spec(descriptor)};
}

}  // namespace kiln::mla
