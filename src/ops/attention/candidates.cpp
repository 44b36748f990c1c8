#include "ops/attention/candidates.h"

#include <array>
#include <cmath>

#include "ops/resources.h"
#include "ops/tile_fields.h"

namespace kiln::attention {
namespace {

// A typical batch: `requests` short queries, beside `prompts` long ones.
struct Regime {
  std::string_view name;
  int requests;
  int q;
  int kv;
  int prompts;
  int prompt_q;
};

enum RegimeIndex : std::uint8_t { kFewDecodes, kDecodes, kSpeculative, kMixed, kPrompts };

constexpr std::array<Regime, 5> kRegimes = {{
    {"decode_r8", 2, 1, 3000, 0, 0},
    {"decode", 48, 1, 3000, 0, 0},
    {"speculative", 24, 4, 3000, 0, 0},
    {"prefill_t1024", 8, 1, 2500, 1, 768},
    {"prefill", 0, 1, 2500, 3, 2500},
}};

constexpr std::size_t kOptionsTimed = 6;

// Costs are times relative to an ideal kernel's. Their weights were fitted on an H100.
double octaves(double value, double ideal) { return std::abs(std::log2(value / ideal)); }

double cost(const Descriptor& descriptor, const Regime& regime, const DecodeTiles& tiles) {
  const int tokens = descriptor.sparse_block > 0 ? 1 : regime.q;
  const int passes = ceil_div(tokens * descriptor.group(), tiles.rows);
  const int kv_bytes = bytes_of(descriptor.kv_format);
  const int row_bytes = descriptor.head_dim * kv_bytes;
  const double in_flight =
      16.0 * tiles.warps * tiles.stages * (row_bytes + descriptor.value_dim * kv_bytes);
  const bool few = regime.requests <= 8;
  // DRAM wants 256 bytes in a row, but more heads make more to merge.
  const double ideal_heads = few ? 1.0 : std::max(1.0, 256.0 / row_bytes);
  return passes + 0.001 * tiles.rows + (tiles.stages == 1 ? 0.02 : 0.0) +
         0.01 * (octaves(in_flight, 128 << 10) + octaves(tiles.heads, ideal_heads)) +
         0.012 * octaves(tiles.warps, 8);
}

std::vector<DecodeTiles> decode_options(const Descriptor& descriptor, const Regime& regime,
                                        const Target& target) {
  if (!uses_decode(descriptor)) return {{}};
  std::vector<DecodeTiles> options;
  for (const int rows : {8, 16, 24, 32}) {
    for (const int warps : {2, 4, 8, 16}) {
      for (const int heads : {1, 2, 4}) {
        for (const int stages : {1, 2, 3, 4}) {
          const DecodeTiles tiles{rows, warps, heads, stages, 1};
          if (objection(descriptor, tiles, target).empty()) options.push_back(tiles);
        }
      }
    }
  }
  rank_by_cost(
      options, [&](const DecodeTiles& tiles) { return cost(descriptor, regime, tiles); },
      kOptionsTimed);
  return options;
}

double cost(const Descriptor& descriptor, const Regime& regime, const PrefillTiles& tiles) {
  const int heads = packed_heads(descriptor);
  const int tile_tokens = tiles.rows / heads;
  const int q = regime.prompts > 0 ? regime.prompt_q : regime.q;
  const double row_waste = 1.0 * ceil_div(q, tile_tokens) * tiles.rows / (q * heads);

  // Under a short window every tile spans the same keys; otherwise half a step is lost on average.
  const int window = descriptor.window > 0 ? descriptor.window : descriptor.expressions.mask_reach;
  const int reach = std::min(window > 0 ? window : regime.kv, regime.kv / 2);
  const int span = reach + std::min(tile_tokens, q) - 1;
  // Invariant steps lie at fixed positions, so a window cuts one at each end.
  const double window_steps =
      descriptor.batch_invariant ? 1.0 * span / tiles.keys + 1 : ceil_div(span, tiles.keys);
  const double steps = reach == window ? window_steps : 1.0 * span / tiles.keys + 0.5;
  const double key_waste = (steps * (tiles.keys + (widens(descriptor) ? 40 : 8)) + 32) / reach;

  if (tiles.wgmma == 0) {
    const int warps = tiles.blocks_per_sm * tiles.rows / 16;
    return row_waste * key_waste * (1 + 4.0 / warps) * (1 + 16.0 / tiles.rows) *
           (tiles.blocks_per_sm == 1 ? 1.15 : 1.0) * (tiles.q_in_registers != 0 ? 1.0 : 1.05);
  }
  // A third warpgroup fills the gaps between products, which narrow heads and FP8 make long.
  const bool softmax_bound =
      (descriptor.head_dim + descriptor.value_dim) * bytes_of(descriptor.q_format) <= 320;
  const double idle = tiles.rows == 64    ? 1.4
                      : tiles.rows == 192 ? 1.0
                      : softmax_bound     ? 1.12
                                          : 1.015;
  const bool q_waits = tiles.q_stages == 1 && tiles.q_in_registers == 0;
  return row_waste * key_waste * idle * (q_waits ? 1.03 : 1.0) *
         (1 + 0.025 * tiles.q_in_registers) * (tiles.keys > 128 ? 1.06 : 1.0);
}

// Two stages of each kind come first, then more KV stages, then more of Q. For prompts, whose
// pieces are folded by one block, a stash in shared memory comes before any of them.
PrefillTiles with_most_stages(const Descriptor& descriptor, const Regime& regime,
                              PrefillTiles tiles, const Target& target) {
  tiles.kv_stages = 2;
  const bool keeps_stash = regime.prompts > 0 && stash_fits_shared(descriptor, tiles);
  const auto grow = [&](int PrefillTiles::* stages, int most) {
    for (PrefillTiles more = tiles; more.*stages < most; tiles = more) {
      ++(more.*stages);
      if (shared_bytes(descriptor, more) > target.shared_bytes_per_block) return;
      if (keeps_stash && !stash_fits_shared(descriptor, more)) return;
    }
  };
  grow(&PrefillTiles::q_stages, 2);
  grow(&PrefillTiles::kv_stages, 4);
  grow(&PrefillTiles::q_stages, 3);
  return tiles;
}

// The portable kernel's best is among them even where wgmma serves, so that Hopper tests it.
std::vector<PrefillTiles> prefill_options(const Descriptor& descriptor, const Regime& regime,
                                          const Target& target) {
  if (!uses_prefill(descriptor)) return {{}};
  std::vector<PrefillTiles> wgmma;
  std::vector<PrefillTiles> portable;
  const auto offer = [&](std::vector<PrefillTiles>& options, const PrefillTiles& tiles) {
    if (objection(descriptor, tiles, target).empty()) options.push_back(tiles);
  };
  for (const int rows : {64, 128, 192}) {
    for (const int keys : {16, 32, 48, 64, 80, 96, 128, 144, 160}) {
      for (const int q_in_registers : {0, 1}) {
        // Without turns, warpgroups can lock into step, and the tensor cores idle while all weigh.
        const PrefillTiles tiles{.wgmma = 1,
                                 .rows = rows,
                                 .keys = keys,
                                 .q_in_registers = q_in_registers,
                                 .take_turns = rows > 64 ? 1 : 0};
        if (keys >= 32) offer(wgmma, with_most_stages(descriptor, regime, tiles, target));
        for (const int blocks_per_sm : {1, 2, 3}) {
          offer(portable, {.rows = rows,
                           .keys = keys,
                           .q_in_registers = q_in_registers,
                           .blocks_per_sm = blocks_per_sm});
        }
      }
    }
  }
  const auto cost_here = [&](const PrefillTiles& tiles) { return cost(descriptor, regime, tiles); };
  rank_by_cost(wgmma, cost_here, kOptionsTimed);
  rank_by_cost(portable, cost_here, wgmma.empty() ? kOptionsTimed : 1);
  wgmma.insert(wgmma.end(), portable.begin(), portable.end());
  return wgmma;
}

}  // namespace

std::vector<Bucket> buckets() {
  std::vector<Bucket> all;
  for (const Regime& regime : kRegimes) {
    Json batch = Json::array();
    if (regime.requests > 0) {
      batch.push_back({{"count", regime.requests}, {"q", regime.q}, {"kv", regime.kv}});
    }
    if (regime.prompts > 0) {
      batch.push_back({{"count", regime.prompts}, {"q", regime.prompt_q}, {"kv", regime.kv}});
    }
    all.push_back({std::string(regime.name), {{"batch", batch}}});
  }
  return all;
}

std::size_t bucket_for(const Limits& batch) {
  if (batch.max_tokens <= batch.max_requests)
    return batch.max_requests <= 8 ? kFewDecodes : kDecodes;
  if (batch.max_tokens <= 8 * batch.max_requests) return kSpeculative;
  return batch.max_tokens <= 1024 ? kMixed : kPrompts;
}

std::vector<Tiles> candidates(const Descriptor& descriptor, std::size_t bucket,
                              const Target& target) {
  // A bucket varies the kernel that takes most of its time, and keeps the other's best guess.
  const Regime& regime = kRegimes.at(bucket);
  const bool varies_prefill =
      !uses_decode(descriptor) || (uses_prefill(descriptor) && regime.prompts > 0);
  const auto decodes =
      decode_options(descriptor, regime.prompts > 0 ? kRegimes[kDecodes] : regime, target);
  const auto prefills =
      prefill_options(descriptor, varies_prefill ? regime : kRegimes[kPrompts], target);
  if (decodes.empty() || prefills.empty()) {
    fail(KILN_UNSUPPORTED,
         "no tile for \"head_dim\" {} fits the shared memory of {}; use 256 or less",
         descriptor.head_dim, target.arch);
  }

  std::vector<Tiles> all;
  if (varies_prefill) {
    for (const PrefillTiles& prefill : prefills) all.push_back({decodes.front(), prefill});
  } else {
    for (const DecodeTiles& decode : decodes) all.push_back({decode, prefills.front()});
  }
  return all;
}

}  // namespace kiln::attention
