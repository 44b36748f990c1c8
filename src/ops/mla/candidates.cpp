#include "ops/mla/candidates.h"

#include <algorithm>
#include <array>

#include "ops/resources.h"

namespace kiln::mla {
namespace {

// A typical batch.
struct Regime {
  std::string_view name;
  int requests;
  int q;
  int kv;
};

enum DenseRegime : std::uint8_t { kFewDecodes, kDecodes, kSpeculative, kPrompts };
constexpr std::array<Regime, 4> kDenseRegimes = {{
    {"decode_r4", 2, 1, 12000},
    {"decode", 80, 1, 3000},
    {"speculative", 48, 2, 3000},
    {"prefill", 2, 256, 3000},
}};

enum SparseRegime : std::uint8_t { kFewSparseDecodes, kSparseDecodes, kSparsePrompts };
constexpr int kMostSparseDecodes = 256;
constexpr std::array<Regime, 3> kSparseRegimes = {{
    {"decode_few", 1, 1, 6000},
    {"decode", 48, 1, 6000},
    {"prefill", 1, 512, 16000},
}};

std::span<const Regime> regimes(const Descriptor& descriptor) {
  if (descriptor.sparse()) return kSparseRegimes;
  return kDenseRegimes;
}

// Up to this many tokens leave each of an H100's SMs at most 160 keys for 16 rows. Blocks of 64
// rows would then leave SMs idle, and spend more time on queries and partial results than on keys.
int few_sparse_tokens(const Descriptor& descriptor) {
  constexpr int kTileKeys = 132 * 160;
  constexpr int kMostTokens = 32;
  // Each block would widen the same FP8 keys, and up to 16 heads take such blocks in any batch.
  if (descriptor.kv_format != Format::kElement || descriptor.q_heads <= 16) return 0;
  const int keys = descriptor.top_k + descriptor.extra_top_k;
  return std::min(kTileKeys / (ceil_div(descriptor.q_heads, 16) * keys), kMostTokens);
}

Tiles with(Tiles tiles, int Tiles::* field, int value) {
  tiles.*field = value;
  return tiles;
}

// With as many stages as fit, up to four: more only lengthen the queues.
Tiles portable(const Descriptor& descriptor, int rows, int keys, const Target& target) {
  Tiles tiles{.portable_rows = rows, .portable_keys = keys, .portable_stages = 4};
  while (tiles.portable_stages > 2 && !objection(descriptor, tiles, target).empty()) {
    --tiles.portable_stages;
  }
  return tiles;
}

std::vector<Tiles> portable_options(const Descriptor& descriptor, int rows, const Target& target) {
  const int block_rows = rows <= 16 ? 16 : 32;
  const Tiles narrow = portable(descriptor, block_rows, 32, target);
  return {portable(descriptor, block_rows, 64, target), narrow,
          with(narrow, &Tiles::portable_stages, std::max(2, narrow.portable_stages - 1))};
}

std::vector<Tiles> hopper_options(const Descriptor& descriptor, int rows, Tiles best) {
  const bool tma = suits_tma(descriptor);
  best.wgmma = 1;
  best.team_blocks = 6;  // more would leave SMs over
  best.multicast = tma && ceil_div(rows, kHopperTile) % 2 == 0 ? 1 : 0;
  std::vector<Tiles> options = {best, with(best, &Tiles::multicast, 0),
                                with(best, &Tiles::hand_over_step, 28)};
  if (tma) {
    options.push_back(with(best, &Tiles::evict_first, 0));
  }
  return options;
}

}  // namespace

std::vector<Bucket> buckets(const Descriptor& descriptor) {
  std::vector<Bucket> all;
  for (const Regime& regime : regimes(descriptor)) {
    const Json entry = {{"count", regime.requests}, {"q", regime.q}, {"kv", regime.kv}};
    all.push_back({std::string(regime.name), {{"batch", Json::array({entry})}}});
  }
  return all;
}

std::size_t bucket_for(const Descriptor& descriptor, const Limits& batch) {
  if (descriptor.sparse()) {
    if (batch.max_tokens <= std::max(few_sparse_tokens(descriptor), 1)) return kFewSparseDecodes;
    return batch.max_tokens <= kMostSparseDecodes ? kSparseDecodes : kSparsePrompts;
  }
  if (batch.max_tokens <= batch.max_requests) {
    return batch.max_requests <= 4 ? kFewDecodes : kDecodes;
  }
  return batch.max_tokens <= 8 * batch.max_requests ? kSpeculative : kPrompts;
}

std::vector<Tiles> candidates(const Descriptor& descriptor, std::size_t bucket,
                              const Target& target) {
  // The rows that share their keys. Long prompts among other requests are not teamed up.
  const Regime& regime = regimes(descriptor)[bucket];
  const bool prompts = !descriptor.sparse() && bucket == kPrompts;
  const int rows = descriptor.q_heads * (descriptor.sparse() || prompts ? 1 : regime.q);

  const std::vector<Tiles> portables = portable_options(descriptor, prompts ? 32 : rows, target);
  std::vector<Tiles> ranked = hopper_options(descriptor, rows, portables.front());
  // At 16 rows the portable kernel keeps up with memory and drains sooner. A speculative step may
  // have more rows than the bucket's typical one.
  const bool speculates_by_tma = suits_tma(descriptor) && bucket == kSpeculative;
  const bool portable_first = rows <= 16 && !prompts && !speculates_by_tma;
  if (target.arch != "sm_90a" || (rows <= 32 && !prompts)) {
    ranked.insert(portable_first ? ranked.begin() : ranked.end(), portables.begin(),
                  portables.end());
  } else {
    ranked.push_back(portables.front());  // in case no Hopper kernel compiles well
  }
  if (descriptor.sparse() && bucket == kFewSparseDecodes) {
    ranked.insert(few_sparse_tokens(descriptor) > 0 ? ranked.begin() : ranked.end(),
                  portable(descriptor, 16, 32, target));
  }

  std::vector<Tiles> legal;
  for (const Tiles& tiles : ranked) {
    if (objection(descriptor, tiles, target).empty() && std::ranges::count(legal, tiles) == 0) {
      legal.push_back(tiles);
    }
  }
  if (legal.empty()) {
    fail(KILN_UNSUPPORTED,
         "no MLA kernel fits the {} bytes of shared memory of {}: use an A100 or a later GPU",
         target.shared_bytes_per_block, target.arch);
  }
  return legal;
}

}  // namespace kiln::mla
