#pragma once

#include <vector>

#include "ops/delta_rule/tiles.h"

namespace kiln::delta_rule {

std::vector<Bucket> buckets(const Descriptor& descriptor);
std::size_t bucket_for(const Descriptor& descriptor, const Limits& batch);

// Legal tiles, the best guess first.
std::vector<Tiles> candidates(const Descriptor& descriptor, std::size_t bucket,
                              const Target& target);

}  // namespace kiln::delta_rule
