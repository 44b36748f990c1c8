#include "ops/sparse_prefill/descriptor.h"

#include <fmt/format.h>

#include "descriptor/fields.h"

namespace kiln::sparse_prefill {
namespace {

// The workspace holds a row of output for each.
constexpr int kMaxTopK = 64;
constexpr const char* kAlternative = R"(or use "attention" with "sparse_block")";

int tile_size(const Fields& fields, std::string_view name) {
  const int size = fields.integer(name, {.max = 65536});
  if (size != 64 && size != 128) {
    fields.unsupported(name, fmt::format("give 64 or 128, {}", kAlternative));
  }
  return size;
}

}  // namespace

Descriptor parse_descriptor(const Json& json) {
  const Fields fields(
      json, "sparse_prefill descriptor",
      {"op", "dtype", "q_heads", "kv_heads", "head_dim", "page_size", "sparse_block", "top_k"});
  fields.expect("op", "sparse_prefill");

  Descriptor descriptor;
  attention::Descriptor& attention = descriptor.attention;
  attention.q_heads = fields.integer("q_heads", {.max = 1024});
  attention.kv_heads = fields.integer("kv_heads", {.max = 1024}, attention.q_heads);
  if (attention.q_heads % attention.kv_heads != 0) {
    fields.invalid("q_heads",
                   fmt::format("give a multiple of \"kv_heads\", which is {}", attention.kv_heads));
  }
  attention.page_size = fields.integer("page_size", {.min = 0, .max = 65536}, 0);
  descriptor.top_k = fields.integer("top_k", {.max = 65536});
  attention.dtype = fields.dtype();
  attention.head_dim = attention.value_dim = tile_size(fields, "head_dim");
  attention.sparse_block = tile_size(fields, "sparse_block");
  if (descriptor.top_k > kMaxTopK) {
    fields.unsupported("top_k", fmt::format("give {} or fewer, {}", kMaxTopK, kAlternative));
  }
  return descriptor;
}

Json canonical_json(const Descriptor& descriptor) {
  const attention::Descriptor& attention = descriptor.attention;
  return {{"op", "sparse_prefill"},
          {"dtype", name_of(attention.dtype)},
          {"q_heads", attention.q_heads},
          {"kv_heads", attention.kv_heads},
          {"head_dim", attention.head_dim},
          {"page_size", attention.page_size},
          {"sparse_block", attention.sparse_block},
          {"top_k", descriptor.top_k}};
}

}  // namespace kiln::sparse_prefill
