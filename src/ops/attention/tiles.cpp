#include "ops/attention/tiles.h"

#include <array>
#include <bit>
#include <numeric>

#include "attention/params.h"
#include "ops/resources.h"
#include "ops/tile_fields.h"

namespace kiln::attention {
namespace {

constexpr std::array<TileField<DecodeTiles>, 5> kDecodeFields = {{
    {"rows", &DecodeTiles::rows, 8, 32},
    {"warps", &DecodeTiles::warps, 1, 16},
    {"heads", &DecodeTiles::heads, 1, 8},
    {"stages", &DecodeTiles::stages, 1, 16},
    {"blocks_per_sm", &DecodeTiles::blocks_per_sm, 1, kMaxBlocksPerSm},
}};

constexpr std::array<TileField<PrefillTiles>, 8> kPrefillFields = {{
    {"wgmma", &PrefillTiles::wgmma, 0, 1},
    {"rows", &PrefillTiles::rows, 64, 192},
    {"keys", &PrefillTiles::keys, 16, 256},
    {"q_in_registers", &PrefillTiles::q_in_registers, 0, 1},
    {"q_stages", &PrefillTiles::q_stages, 1, 4},
    {"kv_stages", &PrefillTiles::kv_stages, 1, 8},
    {"take_turns", &PrefillTiles::take_turns, 0, 1},
    {"blocks_per_sm", &PrefillTiles::blocks_per_sm, 1, 4},
}};

// Room for barriers and schedule records.
constexpr int kBookkeepingBytes = 768;
constexpr int kStepNoteBytes = 64;
constexpr int kHopperSharedBytes = 227 << 10;

// Larger teams would leave too many SMs over.
constexpr int kMostTeamBlocks = 4;

// Swizzled rows take whole 128-byte lines.
int pitch(int bytes) { return round_up(bytes, 128); }

int slice_dim(const Descriptor& descriptor) { return std::min(descriptor.value_dim, 256); }

int stage_bytes(const Descriptor& descriptor, const PrefillTiles& tiles) {
  const auto row_bytes = [&](int value_bytes) {
    return pitch(descriptor.head_dim * value_bytes) + pitch(slice_dim(descriptor) * value_bytes);
  };
  if (tiles.wgmma == 0) {
    return tiles.rows * pitch(descriptor.head_dim * kElementBytes) +
           tiles.keys * row_bytes(kElementBytes) + kBookkeepingBytes;
  }
  const int transposed = descriptor.q_format == Format::kElement ? 0 : descriptor.value_dim * 128;
  const int converted = widens(descriptor) ? tiles.keys * row_bytes(kElementBytes) : transposed;
  return tiles.q_stages * tiles.rows * pitch(descriptor.head_dim * bytes_of(descriptor.q_format)) +
         tiles.kv_stages * tiles.keys * row_bytes(bytes_of(descriptor.kv_format)) + 2 * converted +
         kBookkeepingBytes + (descriptor.expressions.any() ? kStepNoteBytes : 0);
}

int stash_bytes(const Descriptor& descriptor, const PrefillTiles& tiles) {
  return tiles.rows * (descriptor.value_dim + kStashExtraFloats) * 4;
}

bool reads_inputs(const Descriptor& descriptor) {
  return !descriptor.expressions.scope.inputs.empty();
}

// Registers that a feature's state takes from the fragments' budget.
int feature_registers(const Descriptor& descriptor) {
  return descriptor.alibi || descriptor.tree_mask || reads_inputs(descriptor) ? 24 : 0;
}

std::string_view wgmma_objection(const Descriptor& descriptor, const PrefillTiles& tiles,
                                 const Target& target) {
  if (!wgmma_serves(descriptor, target)) return "prefill_wgmma must be 0 here";
  if (tiles.blocks_per_sm != 1 || tiles.kv_stages < 2) {
    return "the wgmma kernel needs one block on an SM, and two KV stages or more";
  }
  if (descriptor.kv_format != Format::kElement && (tiles.keys > 128 || tiles.keys % 32 != 0)) {
    return "prefill_keys must be 32, 64, 96 or 128 for an FP8 cache";
  }
  if (widens(descriptor) && tiles.rows == 192) return "widening leaves no room for 192 rows";
  if (spare_registers(descriptor, tiles) < 0) return "the prefill tile does not fit in registers";
  return {};
}

std::string_view portable_objection(const Descriptor& descriptor, const PrefillTiles& tiles) {
  if (tiles.q_stages != 1 || tiles.kv_stages != 1) {
    return "the portable kernel has one stage of each kind";
  }
  if (tiles.rows == 192 || !std::has_single_bit(static_cast<unsigned>(tiles.keys)) ||
      tiles.keys > 128) {
    return "the portable kernel has 64 or 128 rows, and 16, 32, 64 or 128 keys";
  }
  if (tiles.rows * tiles.blocks_per_sm > kMaxPrefillRowsPerSm) {
    return "prefill_rows x prefill_blocks_per_sm is above 256";
  }
  const int threads = 2 * tiles.rows;
  const int waiting_fp8 =
      descriptor.kv_format == Format::kElement ? 0 : tiles.keys * descriptor.head_dim / 4 / threads;
  const int fragments = tiles.keys / 2 + slice_dim(descriptor) / 2 +
                        tiles.q_in_registers * descriptor.head_dim / 4 + waiting_fp8;
  if (fragments + 72 > std::min(255, kRegistersPerSm / (threads * tiles.blocks_per_sm))) {
    return "the prefill tile does not fit in registers";
  }
  return {};
}

}  // namespace

int decode_max_q(const Descriptor& descriptor) { return std::max(8, 64 / descriptor.group()); }

int team_blocks(const Descriptor& descriptor, const DecodeTiles& tiles) {
  // Heads that select their own keys share no page.
  if (descriptor.sparse_block > 0) return 1;
  return std::gcd(descriptor.kv_heads / tiles.heads, kMostTeamBlocks);
}

int decode_blocks(const Descriptor& descriptor, const DecodeTiles& tiles, int sm_count) {
  const int most = sm_count * tiles.blocks_per_sm;
  // Dense decode saturates memory without its last few SMs. Heads and batches come in multiples of
  // 8, so that such a grid cuts fewer units.
  const bool has_spares = descriptor.sparse_block == 0 && most % 8 <= most / 16;
  const int grain = has_spares ? 8 : team_blocks(descriptor, tiles);
  return std::max(most / grain, 1) * grain;
}

int packed_heads(const Descriptor& descriptor) {
  // More would leave much of a 64-row tile unused.
  int heads = std::min(descriptor.group(), 16);
  while (descriptor.group() % heads != 0) --heads;
  return heads;
}

int box_keys(const Descriptor& descriptor, const PrefillTiles& tiles) {
  return std::gcd(descriptor.page_size, tiles.keys);
}

int invariant_keys(const Descriptor& descriptor, bool wgmma) {
  const int dims = descriptor.head_dim + descriptor.value_dim;
  if (!wgmma) return dims <= 256 ? 64 : dims <= 512 ? 32 : 16;

  // Steps lie at fixed positions, so under a short window a long one is mostly masked.
  const bool short_window = descriptor.window > 0 && descriptor.window <= 256;
  if (descriptor.kv_format == Format::kElement) {
    if (short_window) return 48;
    if (dims <= 256) return 128;
    return feature_registers(descriptor) > 0 ? 64 : 80;
  }
  if (widens(descriptor) && dims > 256) return 32;
  if (short_window || descriptor.head_dim > 128) return 64;
  return widens(descriptor) ? 128 : 96;
}

bool wgmma_serves(const Descriptor& descriptor, const Target& target) {
  // A widening warpgroup leaves too few registers to fold the widest values.
  if (widens(descriptor) && descriptor.batch_invariant && descriptor.value_dim > 192) return false;
  return target.arch == "sm_90a" && !descriptor.token_scales && descriptor.head_dim <= 256;
}

int shared_bytes(const Descriptor& descriptor, const DecodeTiles& tiles) {
  const int kv_bytes = bytes_of(descriptor.kv_format);
  const int notes = descriptor.token_scales || descriptor.sparse_block > 0 ? 256 : 0;
  const int loaded =
      16 * (pitch(descriptor.head_dim * kv_bytes) + pitch(descriptor.value_dim * kv_bytes)) + notes;
  const int partial_rows = pitch(8 * 4 * (descriptor.value_dim + kPartialExtraFloats));
  const int queries =
      tiles.heads * tiles.rows * pitch(descriptor.head_dim * bytes_of(descriptor.q_format));
  return tiles.stages * (tiles.warps * std::max(loaded, partial_rows) + queries) +
         (descriptor.head_dim > 256 ? queries : 0) + kBookkeepingBytes;
}

int spare_registers(const Descriptor& descriptor, const PrefillTiles& tiles) {
  const bool fp8 = descriptor.q_format != Format::kElement;
  const int q_registers = ceil_div(descriptor.head_dim * bytes_of(descriptor.q_format), 32) * 4;
  const int fragments = tiles.q_in_registers * q_registers + tiles.keys * (fp8 ? 5 : 6) / 8 +
                        descriptor.value_dim / 2;
  const int budget = tiles.rows == 192    ? 128
                     : widens(descriptor) ? 184
                     : tiles.rows == 64   ? 216
                                          : 200;
  return budget - fragments - feature_registers(descriptor);
}

bool stash_fits_shared(const Descriptor& descriptor, const PrefillTiles& tiles) {
  return tiles.wgmma != 0 && cuts_keys(descriptor) &&
         stage_bytes(descriptor, tiles) + stash_bytes(descriptor, tiles) <= kHopperSharedBytes;
}

int shared_bytes(const Descriptor& descriptor, const PrefillTiles& tiles) {
  return stage_bytes(descriptor, tiles) +
         (stash_fits_shared(descriptor, tiles) ? stash_bytes(descriptor, tiles) : 0);
}

std::string_view objection(const Descriptor& descriptor, const DecodeTiles& tiles,
                           const Target& target) {
  if (tiles.rows % 8 != 0) return "decode_rows must be a multiple of 8";
  if (tiles.warps % tiles.heads != 0 || descriptor.kv_heads % tiles.heads != 0) {
    return "decode_heads must divide decode_warps and kv_heads";
  }
  if (tiles.heads * tiles.rows > kMaxUnitRows) return "decode_heads x decode_rows is above 64";
  if (shared_bytes(descriptor, tiles) > shared_bytes_for_each(tiles.blocks_per_sm, target)) {
    return "the decode stages do not fit in shared memory";
  }
  const int registers = std::min(255, kRegistersPerSm / (32 * tiles.warps * tiles.blocks_per_sm));
  const int held_q_dims = descriptor.head_dim > 256 ? 0 : descriptor.head_dim;
  if (tiles.rows * (held_q_dims + 2 * descriptor.value_dim) / 64 + 80 > registers) {
    return "the decode rows do not fit in registers";
  }
  return {};
}

std::string_view objection(const Descriptor& descriptor, const PrefillTiles& tiles,
                           const Target& target) {
  const bool wgmma = tiles.wgmma != 0;
  if (tiles.rows % 64 != 0) return "prefill_rows must be a multiple of 64";
  if (tiles.keys % 16 != 0) return "prefill_keys must be a multiple of 16";
  if (descriptor.batch_invariant && (wgmma != wgmma_serves(descriptor, target) ||
                                     tiles.keys != invariant_keys(descriptor, wgmma))) {
    return "batch_invariant fixes prefill_wgmma and prefill_keys at those of the best guess";
  }
  if (shared_bytes(descriptor, tiles) > shared_bytes_for_each(tiles.blocks_per_sm, target)) {
    return "the prefill stages do not fit in shared memory";
  }
  return wgmma ? wgmma_objection(descriptor, tiles, target) : portable_objection(descriptor, tiles);
}

Config to_config(const Descriptor& descriptor, const Tiles& tiles) {
  Config config;
  if (uses_decode(descriptor))
    write_tiles<DecodeTiles>(tiles.decode, kDecodeFields, "decode_", config);
  if (uses_prefill(descriptor)) {
    write_tiles<PrefillTiles>(tiles.prefill, kPrefillFields, "prefill_", config);
  }
  return config;
}

Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target) {
  const auto require_legal = [&](const auto& own) {
    const std::string_view reason = objection(descriptor, own, target);
    if (!reason.empty()) fail(KILN_INVALID_ARGUMENT, "the config is illegal: {}", reason);
    return own;
  };
  Tiles tiles;
  if (uses_decode(descriptor)) {
    tiles.decode = require_legal(read_tiles<DecodeTiles>(config, kDecodeFields, "decode_"));
  }
  if (uses_prefill(descriptor)) {
    tiles.prefill = require_legal(read_tiles<PrefillTiles>(config, kPrefillFields, "prefill_"));
  }
  refuse_unknown_fields(config, to_config(descriptor, tiles));
  return tiles;
}

}  // namespace kiln::attention
