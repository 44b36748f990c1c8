#include "ops/delta_rule/candidates.h"

#include <algorithm>
#include <array>
#include <limits>

namespace kiln::delta_rule {
namespace {

// A prompt's heads run side by side and its tokens do not, so the value heads of all requests decide
// how many blocks can share each. Buckets that no batch of a descriptor can reach are left out.
struct PromptBucket {
  const char* name;
  int most_heads;
  int value_splits;
};
constexpr std::array<PromptBucket, 3> kPromptBuckets = {
    {{"h32", 32, 4}, {"h64", 64, 2}, {"large", std::numeric_limits<int>::max(), 1}}};
constexpr std::size_t kSteps = 0;

std::span<const PromptBucket> prompt_buckets(const Descriptor& descriptor) {
  const auto* first = std::ranges::find_if(kPromptBuckets, [&](const PromptBucket& bucket) {
    return descriptor.value_heads <= bucket.most_heads;
  });
  // An output norm needs whole rows.
  if (descriptor.out_norm != kNoNorm) first = &kPromptBuckets.back();
  return {first, kPromptBuckets.end()};
}

Json batch_of(int requests, int tokens, int drafts = 0) {
  return {{"batch", {{{"count", requests}, {"q", tokens}}}}, {"options", {{"drafts", drafts}}}};
}

// With at most `warps` in a block of the chunk kernel.
Tiles with_chunks(Tiles tiles, int value_splits, int warps, const Descriptor& descriptor,
                  const Target& target) {
  tiles.value_splits = value_splits;
  tiles.stages = warps - descriptor.value_dim / value_splits / 16;
  while (tiles.stages > 2 && !flaw_of(descriptor, tiles, target).empty()) --tiles.stages;
  return tiles;
}

Tiles with_steps(Tiles tiles, int threads, int blocks) {
  tiles.step_threads = threads;
  tiles.step_blocks = blocks;
  return tiles;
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
  const int splits = bucket == kSteps ? 1 : prompt_buckets(descriptor)[bucket - 1].value_splits;
  const Tiles best = with_chunks({.step_threads = 256, .step_blocks = 2, .unroll = 1, .prefetch = 1},
                                 splits, 16, descriptor, target);
  if (bucket == kSteps) return {best, with_steps(best, 512, 1)};
  std::vector<Tiles> all = {best};
  if (splits > 1) all.push_back(with_chunks(best, splits / 2, 16, descriptor, target));
  return all;
}

}  // namespace kiln::delta_rule
