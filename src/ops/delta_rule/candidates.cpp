#include "ops/delta_rule/candidates.h"

#include <algorithm>
#include <array>
#include <limits>

#include "driver/context.h"

namespace kiln::delta_rule {
namespace {

// A prompt's heads run side by side and its tokens do not, so the value heads of all requests
// decide how many blocks can share each. Buckets that no batch of a descriptor can reach are left
// out.
struct PromptBucket {
  const char* name;
  int most_heads;
};
constexpr std::array<PromptBucket, 3> kPromptBuckets = {
    {{"h32", 32}, {"h64", 64}, {"large", std::numeric_limits<int>::max()}}};
constexpr std::size_t kSteps = 0;
constexpr int kChunkWarps = 16;  // the most that leave each thread 128 registers

std::span<const PromptBucket> prompt_buckets(const Descriptor& descriptor) {
  const auto* first = std::ranges::find_if(kPromptBuckets, [&](const PromptBucket& bucket) {
    return descriptor.value_heads <= bucket.most_heads;
  });
  return {first, kPromptBuckets.end()};
}

Json batch_of(int requests, int tokens, int drafts = 0) {
  return {{"batch", {{{"count", requests}, {"q", tokens}}}}, {"options", {{"drafts", drafts}}}};
}

int stages_for(const Descriptor& descriptor, int columns, const Target& target) {
  return std::min(kChunkWarps - state_warps(columns), most_stages(descriptor, columns, target));
}

// The ways to give each of `heads` value heads several blocks, the best guess first.
std::vector<Tiles> wide_options(const Tiles& tiles, int heads, const Descriptor& descriptor,
                                const Target& target) {
  std::vector<Tiles> options;
  const auto add = [&](int blocks, bool team) {
    Tiles wide = tiles;
    wide.wide_blocks = blocks;
    wide.wide_team = team ? 1 : 0;
    wide.wide_stages = stages_for(descriptor, descriptor.value_dim / (team ? 1 : blocks), target);
    const bool fits = blocks == 1 || heads * blocks <= usual_sm_count(target);
    if (fits && flaw_of(descriptor, wide, target).empty()) options.push_back(wide);
  };
  // Blocks that split the value channels each prepare every chunk, which must then be cheap.
  const bool is_cheap =
      descriptor.conv_taps == 0 && (descriptor.head_decay || descriptor.has_shallow_gate());
  if (is_cheap) add(4, false);
  // A cluster lies within one GPC, so 32 clusters of four may not all fit at once.
  add(3, true);
  if (!is_cheap) add(4, false);
  add(4, true);
  add(2, false);
  add(2, true);
  add(1, false);
  return options;
}

// A thread takes 32 values of the state, which leaves it 64 registers. Small blocks keep closest to
// the order of the addresses, and are the faster for it.
Tiles narrow_tiles(const Descriptor& descriptor, const Target& target) {
  const int columns = descriptor.is_bare() ? 32 : descriptor.value_dim;
  const int threads = std::max(columns * descriptor.head_dim / 32, 128);
  // A thread that stages several channels of several tokens needs more.
  const bool stages_much = descriptor.draft_tokens > 0 && threads < 512;
  return {.step_threads = threads,
          .step_blocks = (stages_much ? 512 : 1024) / threads,
          .step_splits = descriptor.value_dim / columns,
          .step_bulk = descriptor.is_bare() && has_bulk_copies(target) ? 1 : 0,
          .stages = stages_for(descriptor, descriptor.value_dim, target),
          .unroll = 1};
}

std::vector<Tiles> step_options(const Tiles& best, const Target& target) {
  std::vector<Tiles> options(has_bulk_copies(target) ? 2 : 1, best);
  if (options.size() > 1) options.back().step_bulk = 1 - best.step_bulk;
  return options;
}

}  // namespace

std::vector<Bucket> buckets(const Descriptor& descriptor) {
  std::vector<Bucket> all = {
      {"steps", batch_of(64, 1 + descriptor.draft_tokens, descriptor.draft_tokens)}};
  for (const PromptBucket& bucket : prompt_buckets(descriptor)) {
    const int prompts = std::max(std::min(bucket.most_heads, 256) / descriptor.value_heads, 1);
    all.push_back({bucket.name, batch_of(prompts, 1024)});
  }
  return all;
}

std::size_t bucket_for(const Descriptor& descriptor, const Limits& batch) {
  if (batch.max_tokens <= batch.max_requests * (1 + descriptor.draft_tokens)) return kSteps;
  const std::span<const PromptBucket> prompts = prompt_buckets(descriptor);
  const auto is_outgrown = [&](const PromptBucket& bucket) {
    return batch.max_requests * descriptor.value_heads > bucket.most_heads;
  };
  return 1 + std::ranges::count_if(prompts.first(prompts.size() - 1), is_outgrown);
}

std::vector<Tiles> candidates(const Descriptor& descriptor, std::size_t bucket,
                              const Target& target) {
  const Tiles narrow = narrow_tiles(descriptor, target);
  // Many requests may be one prompt among decodes.
  const std::span<const PromptBucket> prompts = prompt_buckets(descriptor);
  const bool has_few_requests = bucket != kSteps && bucket < prompts.size();
  const int requests =
      has_few_requests ? prompts[bucket - 1].most_heads / descriptor.value_heads : 1;
  std::vector<Tiles> wide =
      wide_options(narrow, requests * descriptor.value_heads, descriptor, target);
  if (has_few_requests) return wide;
  if (bucket == kSteps) return step_options(wide.front(), target);
  return {wide.front()};
}

}  // namespace kiln::delta_rule
