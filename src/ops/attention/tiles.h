// Attention's tile parameters, and which are legal.
#pragma once

#include <string_view>

#include "ops/attention/descriptor.h"
#include "ops/operation.h"

namespace kiln::attention {

// These bound the workspace.
constexpr int kMaxBlocksPerSm = 2;
constexpr int kMaxUnitRows = 64;  // of a decode unit, over all its KV heads
constexpr int kMaxPrefillRowsPerSm = 256;

struct DecodeTiles {
  int rows = 0;   // (token, query head) pairs that share one pass over the keys
  int warps = 0;  // of a block
  int heads = 0;  // KV heads of a block; the warps of each split its keys
  int stages = 0;
  int blocks_per_sm = 0;
};

struct PrefillTiles {
  int wgmma = 0;  // 0: the portable kernel
  int rows = 0;
  int keys = 0;
  int q_in_registers = 0;
  // Of the wgmma kernel.
  int q_stages = 1;
  int kv_stages = 1;
  int take_turns = 0;  // warpgroups, if there are several, issue their products in rotation
  // Of the portable kernel.
  int blocks_per_sm = 1;
};

struct Tiles {
  DecodeTiles decode;
  PrefillTiles prefill;
};

// Block-sparse queries all go to the decode kernel, and batch-invariant ones to a prefill kernel.
inline bool uses_decode(const Descriptor& descriptor) { return !descriptor.batch_invariant; }
inline bool uses_prefill(const Descriptor& descriptor) { return descriptor.sparse_block == 0; }

// An FP8 cache under 16-bit queries.
inline bool widens(const Descriptor& descriptor) {
  return descriptor.kv_format != descriptor.q_format;
}

// Whether a block may attend a tile's keys in pieces, and so needs a stash for their fold.
inline bool cuts_keys(const Descriptor& descriptor) {
  return descriptor.batch_invariant || descriptor.q_format != Format::kElement;
}

inline int bytes_of(Format format) { return format == Format::kElement ? 2 : 1; }

// The longest query that the decode kernel takes when a prefill kernel runs too.
int decode_max_q(const Descriptor& descriptor);

// Decode blocks that take the same keys under neighbouring KV heads.
int team_blocks(const Descriptor& descriptor, const DecodeTiles& tiles);

// The decode kernel's grid, in whole teams.
int decode_blocks(const Descriptor& descriptor, const DecodeTiles& tiles, int sm_count);

// Query heads in one prefill tile. They share its K and V.
int packed_heads(const Descriptor& descriptor);

// Keys in one of the wgmma kernel's TMA boxes, which cannot cross a page.
int box_keys(const Descriptor& descriptor, const PrefillTiles& tiles);

// The key tile under batch_invariant. It and the kind of MMA decide a row's rounding.
int invariant_keys(const Descriptor& descriptor, bool wgmma);

bool wgmma_serves(const Descriptor& descriptor, const Target& target);

// What the wgmma kernel's fragments leave of a consumer's budget. Negative if they do not fit.
int spare_registers(const Descriptor& descriptor, const PrefillTiles& tiles);

// Whether the wgmma kernel's stages leave room for the stash. Otherwise it lies in the workspace.
bool stash_fits_shared(const Descriptor& descriptor, const PrefillTiles& tiles);

// The templates assert that their layouts fit in these.
int shared_bytes(const Descriptor& descriptor, const DecodeTiles& tiles);
int shared_bytes(const Descriptor& descriptor, const PrefillTiles& tiles);

// Why the tiles are illegal; empty if they are legal.
std::string_view objection(const Descriptor& descriptor, const DecodeTiles& tiles,
                           const Target& target);
std::string_view objection(const Descriptor& descriptor, const PrefillTiles& tiles,
                           const Target& target);

// A config holds only the parameters of the kernels that the descriptor uses.
Config to_config(const Descriptor& descriptor, const Tiles& tiles);
Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target);

}  // namespace kiln::attention
