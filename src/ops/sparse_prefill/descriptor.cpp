#include "ops/sparse_prefill/descriptor.h"

#include <fmt/format.h>

#include "descriptor/fields.h"

namespace kiln::sparse_prefill {
namespace {

constexpr int kMaxSparseBlock = 1024;

}  // namespace

bool Descriptor::two_phases() const {
  constexpr int kMostPartials = 64;  // the workspace holds a row of output for each
  return (attention.sparse_block == 64 || attention.sparse_block == 128) &&
         attention.head_dim <= 128 && top_k <= kMostPartials;
}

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
  attention.head_dim = attention.value_dim = fields.integer("head_dim", {.max = 65536});
  attention.sparse_block = fields.integer("sparse_block", {.max = 65536});
  attention.dtype = fields.dtype();
  if (attention.head_dim != 64 && attention.head_dim != 128 && attention.head_dim != 256) {
    fields.unsupported("head_dim",
                       R"(give 64, 128 or 256, or use "attention" with "sparse_block")");
  }
  if (attention.sparse_block > kMaxSparseBlock) {
    fields.unsupported("sparse_block", fmt::format("give at most {}", kMaxSparseBlock));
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
