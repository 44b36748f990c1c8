#include "ops/indexer/descriptor.h"

#include <fmt/format.h>

#include "descriptor/fields.h"

namespace kiln::indexer {
namespace {

constexpr int kMaxHeads = 64;
constexpr int kMaxHeadDim = 128;
constexpr int kDimStep = 32;

void check_combinations(const Fields& fields, const Descriptor& descriptor) {
  if (descriptor.open_block && descriptor.key_tokens == 1) {
    fields.invalid("open_block",
                   "no token waits to be pooled, so set \"key_tokens\" or give false");
  }
  if (!descriptor.by_block()) {
    if (descriptor.local_blocks == 0) return;
    fields.invalid("local_blocks", "there are no blocks, so set \"sparse_block\" or give 0");
  }
  if (descriptor.sparse_block != 32 && descriptor.sparse_block != 64 &&
      descriptor.sparse_block != 128) {
    fields.unsupported("sparse_block", "give 32, 64 or 128");
  }
  if (descriptor.key_tokens > 1) fields.unsupported("key_tokens", "with \"sparse_block\", give 1");
  if (descriptor.fp8()) fields.unsupported("kv_dtype", "with \"sparse_block\", give \"dtype\"'s");
}

}  // namespace

Descriptor parse_descriptor(const Json& json) {
  const Fields fields(json, "indexer descriptor",
                      {"op", "dtype", "kv_dtype", "q_heads", "head_dim", "page_size", "key_tokens",
                       "open_block", "sparse_block", "local_blocks"});
  fields.expect("op", "indexer");

  Descriptor descriptor;
  descriptor.q_heads = fields.integer("q_heads", {.max = 1024});
  descriptor.head_dim = fields.integer("head_dim", {.max = 4096}, 128);
  descriptor.page_size = fields.integer("page_size", {.max = 65536}, 64);
  descriptor.key_tokens = fields.integer("key_tokens", {.max = 1024}, 1);
  descriptor.open_block = fields.boolean("open_block", false);
  descriptor.sparse_block = fields.integer("sparse_block", {.min = 0, .max = 1024}, 0);
  descriptor.local_blocks = fields.integer("local_blocks", {.min = 0, .max = 4096}, 0);
  descriptor.dtype = fields.dtype();
  descriptor.kv_format =
      fields.format("kv_dtype", descriptor.dtype, {Format::kElement, Format::kE4m3});
  check_combinations(fields, descriptor);
  if (descriptor.q_heads > kMaxHeads) {
    fields.unsupported("q_heads", fmt::format("give {} or fewer", kMaxHeads));
  }
  if (descriptor.head_dim > kMaxHeadDim || descriptor.head_dim % kDimStep != 0) {
    fields.unsupported("head_dim",
                       fmt::format("give a multiple of {} up to {}", kDimStep, kMaxHeadDim));
  }
  return descriptor;
}

Json canonical_json(const Descriptor& descriptor) {
  return {{"op", "indexer"},
          {"dtype", name_of(descriptor.dtype)},
          {"kv_dtype", name_of(descriptor.kv_format, descriptor.dtype)},
          {"q_heads", descriptor.q_heads},
          {"head_dim", descriptor.head_dim},
          {"page_size", descriptor.page_size},
          {"key_tokens", descriptor.key_tokens},
          {"open_block", descriptor.open_block},
          {"sparse_block", descriptor.sparse_block},
          {"local_blocks", descriptor.local_blocks}};
}

}  // namespace kiln::indexer
