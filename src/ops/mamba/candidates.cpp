#include "ops/mamba/candidates.h"

#include <algorithm>

#include "support/error.h"

namespace kiln::mamba {
namespace {

enum BucketIndex : std::uint8_t { kFewSteps, kManySteps, kPrompts };

constexpr int kFewRequests = 8;
constexpr std::size_t kMostScans = 4;

Json batch_of(int count, int q) {
  return {{"batch", Json::array({Json{{"count", count}, {"q", q}}})}};
}

// A small batch waits on latency and wants the most threads; a large one wants bytes in flight.
std::vector<StepTiles> step_options(const Descriptor& descriptor, std::size_t bucket) {
  if (bucket == kFewSteps || descriptor.version == 1) return {{4, 2, 1}, {8, 2, 1}, {4, 4, 1}};
  return {{4, 4, 1}, {4, 8, 1}, {8, 4, 1}, {4, 4, 2}, {4, 2, 2}};
}

std::vector<Tiles> scan_options(const Descriptor& descriptor) {
  const int states = std::max(descriptor.state_dim / 4, 4);
  return {{.scan = {32, states, 1, 32, 16}},
          {.scan = {32, states, 1, 32, 8}},
          {.scan = {32, states, 1, 64, 16}},
          {.scan = {64, states, 1, 32, 16}}};
}

int block_dims_for(int head_dim) {
  for (const int dims : {64, 80, 48, 32}) {
    if (head_dim % dims == 0) return dims;
  }
  return 16;
}

std::vector<Tiles> chunk_options(const Descriptor& descriptor) {
  std::vector<Tiles> options = {{.chunk = {64, 64, 4, 4, 1}}, {.chunk = {64, 64, 3, 4, 1}}};
  const int dims = block_dims_for(descriptor.head_dim);
  // A state warp's registers limit the warps of a block.
  const int most_warps = descriptor.state_dim > 128 ? 8 : 12;
  for (const int tokens : {64, 32, 16}) {
    const int movers = std::min(most_warps - dims / 16 - tokens / 16, 4);
    if (movers < 2) continue;
    for (const int stages : {4, 3}) options.push_back({.chunk = {tokens, dims, stages, movers, 0}});
  }
  return options;
}

}  // namespace

std::vector<Bucket> buckets() {
  return {{"steps8", batch_of(4, 1)}, {"steps", batch_of(64, 1)}, {"prompts", batch_of(2, 2048)}};
}

std::size_t bucket_for(const Limits& batch) {
  if (batch.max_tokens > kLongestStepped * std::max<std::int64_t>(batch.max_requests, 1)) {
    return kPrompts;
  }
  return batch.max_requests <= kFewRequests ? kFewSteps : kManySteps;
}

std::vector<Tiles> candidates(const Descriptor& descriptor, std::size_t bucket,
                              const Target& target) {
  const std::vector<StepTiles> steps = step_options(descriptor, bucket);
  std::vector<Tiles> scans;
  for (Tiles tiles :
       descriptor.version == 1 ? scan_options(descriptor) : chunk_options(descriptor)) {
    tiles.step = steps.front();
    if (scans.size() < kMostScans && !broken_rule(descriptor, tiles, target))
      scans.push_back(tiles);
  }
  if (scans.empty()) {
    fail(KILN_UNSUPPORTED, "no Mamba kernel for \"state_dim\" {} fits {}'s shared memory; lower it",
         descriptor.state_dim, target.arch);
  }
  if (bucket == kPrompts) return scans;
  std::vector<Tiles> options(steps.size(), scans.front());
  for (std::size_t i = 0; i < steps.size(); ++i) options[i].step = steps[i];
  return options;
}

}  // namespace kiln::mamba
