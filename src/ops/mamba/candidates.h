#pragma once

#include <vector>

#include "ops/mamba/tiles.h"

namespace kiln::mamba {

// Beside a longer request, those of up to this many tokens are stepped through and not scanned.
constexpr int kLongestStepped = 8;

std::vector<Bucket> buckets();
std::size_t bucket_for(const Limits& batch);

// Legal, and best guess first. They vary only the kernel that the bucket's time goes into.
std::vector<Tiles> candidates(const Descriptor& descriptor, std::size_t bucket,
                              const Target& target);

}  // namespace kiln::mamba
