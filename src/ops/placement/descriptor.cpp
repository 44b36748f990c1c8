#include "ops/placement/descriptor.h"

#include <fmt/format.h>

#include "descriptor/fields.h"

namespace kiln::placement {
namespace {

// The plan fits in static shared memory.
constexpr int kMaxExperts = 1024;
constexpr int kMaxRanks = 256;

}  // namespace

Descriptor parse_descriptor(const Json& json) {
  const Fields fields(json, "placement descriptor", {"op", "experts", "ranks", "top_k"});
  fields.expect("op", "placement");

  const int experts = fields.integer("experts", {.max = 65536});
  const Descriptor descriptor{.experts = experts,
                              .ranks = fields.integer("ranks", {.max = experts}),
                              .top_k = fields.integer("top_k", {.max = experts})};
  if (experts > kMaxExperts) {
    fields.unsupported("experts", fmt::format("give {} or fewer", kMaxExperts));
  }
  if (descriptor.ranks > kMaxRanks || experts % descriptor.ranks != 0) {
    fields.unsupported("ranks", fmt::format("give a divisor of \"experts\", which is {}, up to {}",
                                            experts, kMaxRanks));
  }
  return descriptor;
}

Json canonical_json(const Descriptor& descriptor) {
  return {{"op", "placement"},
          {"experts", descriptor.experts},
          {"ranks", descriptor.ranks},
          {"top_k", descriptor.top_k}};
}

}  // namespace kiln::placement
