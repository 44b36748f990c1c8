#include "ops/row_gather/descriptor.h"

#include <fmt/format.h>

#include "descriptor/fields.h"

namespace kiln::row_gather {
namespace {

constexpr int kMaxNgram = 8;

}  // namespace

Descriptor parse_descriptor(const Json& json) {
  const Fields fields(json, "row_gather descriptor",
                      {"op", "dtype", "table_dtype", "heads", "head_dim", "ngram"});
  fields.expect("op", "row_gather");

  const ElementType dtype = fields.dtype();
  const Descriptor descriptor{
      .dtype = dtype,
      .table_format = fields.format("table_dtype", dtype, {Format::kElement, Format::kE4m3}),
      .heads = fields.integer("heads", {.max = 1024}, 1),
      .head_dim = fields.integer("head_dim", {.max = 65536}),
      .ngram = fields.integer("ngram", {.min = 0, .max = 1024}, 0)};
  if (descriptor.head_dim % descriptor.chunk_values() != 0) {
    fields.unsupported("head_dim", fmt::format("give a multiple of {}", descriptor.chunk_values()));
  }
  if (descriptor.ngram == 1) fields.invalid("ngram", "give 2 or more, or 0 to pass indices");
  if (descriptor.ngram > kMaxNgram) {
    fields.unsupported("ngram", fmt::format("give {} or fewer, or 0 to pass indices", kMaxNgram));
  }
  if (descriptor.ngram > 0 && descriptor.heads % (descriptor.ngram - 1) != 0) {
    fields.invalid("heads", fmt::format("give a multiple of \"ngram\" - 1, which is {}",
                                        descriptor.ngram - 1));
  }
  return descriptor;
}

Json canonical_json(const Descriptor& descriptor) {
  return {{"op", "row_gather"},
          {"dtype", name_of(descriptor.dtype)},
          {"table_dtype", name_of(descriptor.table_format, descriptor.dtype)},
          {"heads", descriptor.heads},
          {"head_dim", descriptor.head_dim},
          {"ngram", descriptor.ngram}};
}

}  // namespace kiln::row_gather
