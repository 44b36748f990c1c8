#include "ops/attn_res/descriptor.h"

#include <fmt/format.h>

namespace kiln::attn_res {
namespace {

// A token's blocks stay in the registers of one SM, and may take half of them.
constexpr int kMostSummarizedElements = 65536;

}  // namespace

Descriptor parse_descriptor(const Json& json) {
  const Fields fields(json, "attn_res descriptor", {"op", "dtype", "hidden", "norm_eps"});
  fields.expect("op", "attn_res");
  return {residual::parse_row_format(fields)};
}

SummaryDescriptor parse_summary_descriptor(const Json& json) {
  const Fields fields(json, "attn_res_summary descriptor",
                      {"op", "dtype", "hidden", "norm_eps", "max_blocks"});
  fields.expect("op", "attn_res_summary");
  const SummaryDescriptor descriptor{residual::parse_row_format(fields),
                                     fields.integer("max_blocks", {.max = 16}, 8)};
  if (descriptor.max_blocks * descriptor.hidden > kMostSummarizedElements) {
    fields.unsupported("hidden",
                       fmt::format("keep hidden * max_blocks within {}, or pass the blocks to "
                                   "\"attn_res\" itself",
                                   kMostSummarizedElements));
  }
  return descriptor;
}

Json canonical_json(const Descriptor& descriptor) {
  return residual::canonical_json("attn_res", descriptor);
}

Json canonical_json(const SummaryDescriptor& descriptor) {
  Json json = residual::canonical_json("attn_res_summary", descriptor);
  json["max_blocks"] = descriptor.max_blocks;
  return json;
}

}  // namespace kiln::attn_res
