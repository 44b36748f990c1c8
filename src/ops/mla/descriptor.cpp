#include "ops/mla/descriptor.h"

#include <fmt/format.h>

#include "descriptor/fields.h"

namespace kiln::mla {
namespace {

constexpr int kMaxHeads = 128;
constexpr Fields::Range kHeads{.max = 1024};
constexpr Fields::Range kDims{.min = 0, .max = 4096};
constexpr Fields::Range kCounts{.min = 0, .max = 65536};

constexpr int kShortLatentDim = kValueDim - kRopeDim;

void read_dims(const Fields& fields, Descriptor& descriptor) {
  descriptor.latent_dim = fields.integer("latent_dim", kDims, kValueDim);
  if (descriptor.latent_dim != kValueDim &&
      (descriptor.latent_dim != kShortLatentDim || !descriptor.sparse())) {
    fields.unsupported("latent_dim",
                       fmt::format("give {}, or {} with \"top_k\"", kValueDim, kShortLatentDim));
  }
  if (fields.integer("rope_dim", kDims, kRopeDim) != kRopeDim) {
    fields.unsupported("rope_dim", fmt::format("give {}", kRopeDim));
  }
}

void read_lists(const Fields& fields, Descriptor& descriptor) {
  descriptor.top_k_lens = fields.boolean("top_k_lens", false);
  if (descriptor.top_k_lens && !descriptor.sparse()) {
    fields.invalid("top_k_lens", "dense attention has no lists, so set \"top_k\" or give false");
  }
  descriptor.extra_top_k = fields.integer("extra_top_k", kCounts, 0);
  const bool extra = descriptor.extra_top_k > 0;
  if (extra && !descriptor.sparse()) {
    fields.unsupported("extra_top_k", "set \"top_k\" too, or give 0");
  }
  descriptor.extra_page_size =
      fields.integer("extra_page_size", kCounts, extra ? descriptor.page_size : 0);
  if (!extra && descriptor.extra_page_size > 0) {
    fields.invalid("extra_page_size", "there is one cache, so set \"extra_top_k\" or omit this");
  }
}

void read_ends(const Fields& fields, Descriptor& descriptor) {
  const auto read = [&](std::string_view name) {
    const bool wanted = fields.boolean(name, false);
    if (wanted && !descriptor.rope_is_value()) {
      fields.unsupported(name,
                         fmt::format("set \"latent_dim\": {}, or give false", kShortLatentDim));
    }
    return wanted;
  };
  descriptor.q_norm = read("q_norm");
  descriptor.rotate_q = read("rotate_q");
  descriptor.unrotate_out = read("unrotate_out");
  descriptor.out_format =
      fields.format("out_dtype", descriptor.dtype, {Format::kElement, Format::kE4m3});
}

}  // namespace

Descriptor parse_descriptor(const Json& json) {
  const Fields fields(
      json, "mla descriptor",
      {"op", "dtype", "q_heads", "latent_dim", "rope_dim", "page_size", "causal", "top_k",
       "kv_dtype", "kv_scales", "batch_invariant", "sinks", "top_k_lens", "extra_top_k",
       "extra_page_size", "q_norm", "rotate_q", "unrotate_out", "out_dtype"});
  fields.expect("op", "mla");

  Descriptor descriptor;
  descriptor.q_heads = fields.integer("q_heads", kHeads);
  descriptor.top_k = fields.integer("top_k", kCounts, 0);
  const bool sparse = descriptor.sparse();
  descriptor.page_size = fields.integer("page_size", kCounts, sparse ? 0 : 64);
  if (!sparse && descriptor.page_size == 0) {
    fields.invalid("page_size", "only \"top_k\" reads flat slots, so set that or give 1 or more");
  }
  descriptor.causal = fields.boolean("causal", !sparse);
  if (sparse && descriptor.causal) {
    fields.invalid("causal", "with \"top_k\" the indices are the only mask, so give false");
  }
  descriptor.batch_invariant = fields.boolean("batch_invariant", false);

  descriptor.dtype = fields.dtype();
  descriptor.kv_format =
      fields.format("kv_dtype", descriptor.dtype, {Format::kElement, Format::kE4m3});
  descriptor.group_scales = fields.choice("kv_scales", {"tensor", "group"}, {"token"}) == "group";
  if (descriptor.group_scales && descriptor.kv_format == Format::kElement) {
    fields.invalid("kv_scales",
                   R"(groups need "kv_dtype": "fp8_e4m3", so set that or give "tensor")");
  }
  if (descriptor.q_heads > kMaxHeads) {
    fields.unsupported("q_heads", fmt::format("give {} or fewer", kMaxHeads));
  }
  descriptor.sinks = fields.boolean("sinks", false);
  read_dims(fields, descriptor);
  read_lists(fields, descriptor);
  read_ends(fields, descriptor);
  return descriptor;
}

Json canonical_json(const Descriptor& descriptor) {
  Json json = {{"op", "mla"},
               {"dtype", name_of(descriptor.dtype)},
               {"q_heads", descriptor.q_heads},
               {"latent_dim", descriptor.latent_dim},
               {"rope_dim", kRopeDim},
               {"page_size", descriptor.page_size},
               {"causal", descriptor.causal},
               {"top_k", descriptor.top_k},
               {"kv_dtype", name_of(descriptor.kv_format, descriptor.dtype)},
               {"kv_scales", descriptor.group_scales ? "group" : "tensor"},
               {"batch_invariant", descriptor.batch_invariant}};
  // These appear only when set, so that records made without them keep their keys.
  for (const auto& [name, set] : {std::pair{"sinks", descriptor.sinks},
                                  {"top_k_lens", descriptor.top_k_lens},
                                  {"q_norm", descriptor.q_norm},
                                  {"rotate_q", descriptor.rotate_q},
                                  {"unrotate_out", descriptor.unrotate_out}}) {
    if (set) json[name] = true;
  }
  if (descriptor.extra_top_k > 0) {
    json["extra_top_k"] = descriptor.extra_top_k;
    json["extra_page_size"] = descriptor.extra_page_size;
  }
  if (descriptor.fp8_out()) json["out_dtype"] = name_of(descriptor.out_format, descriptor.dtype);
  return json;
}

}  // namespace kiln::mla
