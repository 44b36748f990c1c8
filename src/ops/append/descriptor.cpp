#include "ops/append/descriptor.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "descriptor/fields.h"

namespace kiln::append {
namespace {

constexpr Fields::Range kHeads{.max = 1024};
// Rows of whole 16-byte vectors.
constexpr Fields::Range kDims{.min = 8, .max = 1024, .multiple_of = 8};
constexpr Fields::Range kPageSizes{.min = 0, .max = 65536};
// Each half of the rotated part is whole vectors too.
constexpr int kRopeStep = 16;

// In the order of Scales.
constexpr std::array<std::string_view, 3> kScaleNames = {"tensor", "token", "group"};

Scales read_scales(const Fields& fields, const Descriptor& descriptor) {
  const std::string name =
      fields.choice("kv_scales", {kScaleNames[0], kScaleNames[1], kScaleNames[2]});
  const auto scales =
      static_cast<Scales>(std::ranges::find(kScaleNames, name) - kScaleNames.begin());
  if (scales != Scales::kTensor && descriptor.kv_format == Format::kElement) {
    fields.invalid("kv_scales", "only an FP8 cache has scales, so set \"kv_dtype\" or omit this");
  }
  if (scales != Scales::kGroup) return scales;
  if (descriptor.kv_format != Format::kE4m3) {
    fields.unsupported("kv_dtype", "with \"kv_scales\": \"group\", give \"fp8_e4m3\"");
  }
  if (descriptor.kv_heads != 1) {
    fields.unsupported("kv_heads", "with \"kv_scales\": \"group\", give 1");
  }
  if (descriptor.value_dim % kScaleGroup != 0 && descriptor.value_dim != kExponentValueDim) {
    fields.invalid("value_dim",
                   fmt::format("with \"kv_scales\": \"group\", give {} or a multiple of {}",
                               kExponentValueDim, kScaleGroup));
  }
  return scales;
}

void read_rope(const Fields& fields, Descriptor& descriptor) {
  descriptor.rope_dim =
      fields.integer("rope_dim", {.min = 0, .max = descriptor.head_dim, .multiple_of = 2}, 0);
  if (descriptor.rope_dim % kRopeStep != 0) {
    fields.unsupported("rope_dim", fmt::format("give a multiple of {}, or give 0 and rotate "
                                               "before appending",
                                               kRopeStep));
  }
  descriptor.rope_interleaved = fields.boolean("rope_interleaved", false);
  if (descriptor.rope_interleaved && descriptor.rope_dim == 0) {
    fields.invalid("rope_interleaved", "nothing is rotated, so set \"rope_dim\" or give false");
  }
}

}  // namespace

Descriptor parse_descriptor(const Json& json) {
  const Fields fields(json, "append descriptor",
                      {"op", "dtype", "kv_heads", "head_dim", "value_dim", "page_size", "kv_dtype",
                       "kv_scales", "rope_dim", "rope_interleaved"});
  fields.expect("op", "append");

  Descriptor descriptor;
  descriptor.kv_heads = fields.integer("kv_heads", kHeads);
  descriptor.head_dim = fields.integer("head_dim", kDims);
  descriptor.value_dim = fields.integer("value_dim", kDims, descriptor.head_dim);
  descriptor.page_size = fields.integer("page_size", kPageSizes, 0);
  descriptor.dtype = fields.dtype();
  descriptor.kv_format =
      fields.format("kv_dtype", descriptor.dtype, {Format::kElement, Format::kE4m3, Format::kE5m2});
  descriptor.scales = read_scales(fields, descriptor);
  read_rope(fields, descriptor);
  return descriptor;
}

Json canonical_json(const Descriptor& descriptor) {
  return {{"op", "append"},
          {"dtype", name_of(descriptor.dtype)},
          {"kv_heads", descriptor.kv_heads},
          {"head_dim", descriptor.head_dim},
          {"value_dim", descriptor.value_dim},
          {"page_size", descriptor.page_size},
          {"kv_dtype", name_of(descriptor.kv_format, descriptor.dtype)},
          {"kv_scales", kScaleNames.at(static_cast<std::size_t>(descriptor.scales))},
          {"rope_dim", descriptor.rope_dim},
          {"rope_interleaved", descriptor.rope_interleaved}};
}

}  // namespace kiln::append
