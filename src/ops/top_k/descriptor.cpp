#include "ops/top_k/descriptor.h"

#include <fmt/format.h>

#include "descriptor/fields.h"

namespace kiln::top_k {
namespace {

// Its candidates fit the shared memory of every GPU.
constexpr int kMaxTopK = 4096;

}  // namespace

Descriptor parse_descriptor(const Json& json) {
  const Fields fields(json, "top_k descriptor", {"op", "top_k", "heads", "page_size"});
  fields.expect("op", "top_k");

  const Descriptor descriptor{
      .top_k = fields.integer("top_k", {.max = 65536}),
      .heads = fields.integer("heads", {.max = 1024}, 1),
      .page_size = fields.integer("page_size", {.min = 0, .max = 65536}, 0)};
  if (descriptor.top_k > kMaxTopK) {
    fields.unsupported("top_k", fmt::format("give {} or fewer", kMaxTopK));
  }
  return descriptor;
}

Json canonical_json(const Descriptor& descriptor) {
  return {{"op", "top_k"},
          {"top_k", descriptor.top_k},
          {"heads", descriptor.heads},
          {"page_size", descriptor.page_size}};
}

}  // namespace kiln::top_k
