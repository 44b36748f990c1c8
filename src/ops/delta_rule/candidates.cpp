#include "ops/delta_rule/candidates.h"

#include <algorithm>

namespace kiln::delta_rule {
namespace {

// A prompt's heads run side by side and its tokens do not, so the value heads of all requests decide
// how many blocks can share each.
enum BucketIndex : std::uint8_t { kSteps, kHeads32, kHeads64, kManyHeads };

Json batch_of(int requests, int tokens, int drafts = 0) {
  return {{"batch", {{{"count", requests}, {"q", tokens}}}}, {"options", {{"drafts", drafts}}}};
}

int value_splits_for(const Descriptor& descriptor, std::size_t bucket) {
  if (descriptor.out_norm != kNoNorm) return 1;
  if (bucket == kHeads32) return 4;
  return bucket == kHeads64 ? 2 : 1;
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
  const auto prompts = [&](int heads) { return std::max(heads / descriptor.value_heads, 1); };
  return {{"steps", batch_of(64, 1 + descriptor.draft_tokens, descriptor.draft_tokens)},
          {"h32", batch_of(prompts(32), 2048)},
          {"h64", batch_of(prompts(64), 2048)},
          {"large", batch_of(prompts(256), 1024)}};
}

std::size_t bucket_for(const Descriptor& descriptor, const Limits& batch) {
  if (batch.max_tokens <= batch.max_requests * (1 + descriptor.draft_tokens)) return kSteps;
  const std::int64_t heads = batch.max_requests * descriptor.value_heads;
  if (heads <= 32) return kHeads32;
  return heads <= 64 ? kHeads64 : kManyHeads;
}

std::vector<Tiles> candidates(const Descriptor& descriptor, std::size_t bucket,
                              const Target& target) {
  const int splits = value_splits_for(descriptor, bucket);
  const Tiles best = with_chunks({.step_threads = 256, .step_blocks = 2, .unroll = 1, .prefetch = 1},
                                 splits, 16, descriptor, target);
  if (bucket == kSteps) return {best, with_steps(best, 512, 1)};
  std::vector<Tiles> all = {best};
  if (splits > 1) all.push_back(with_chunks(best, splits / 2, 16, descriptor, target));
  return all;
}

}  // namespace kiln::delta_rule
