#include "ops/delta_rule/descriptor.h"

#include <fmt/format.h>

#include <array>

#include "descriptor/fields.h"

namespace kiln::delta_rule {
namespace {

constexpr Fields::Range kHeads{.max = 1024};
constexpr int kMaxConvTaps = 4;
constexpr int kMaxDraftTokens = 7;
constexpr std::array kOutNormNames = {"none", "sigmoid", "silu"};

int read_dim(const Fields& fields, std::string_view name, std::optional<int> fallback) {
  const int dim = fields.integer(name, {.max = 4096}, fallback);
  if (dim != 64 && dim != 128) fields.unsupported(name, "give 64 or 128");
  return dim;
}

int read_count(const Fields& fields, std::string_view name, int most) {
  const int count = fields.integer(name, {.min = 0, .max = 4096}, 0);
  if (count > most) fields.unsupported(name, fmt::format("give {} or fewer", most));
  return count;
}

// For a number that only some setting of another field has. Without that setting it is 0.
double read_number_if(bool applies, const Fields& fields, std::string_view name, double least,
                      double most, double fallback, std::string_view setting) {
  if (applies) return fields.number(name, least, most, fallback);
  if (fields.number(name, 0) != 0) {
    fields.invalid(name, fmt::format("it needs {}, so set that or leave it out", setting));
  }
  return 0;
}

}  // namespace

Descriptor parse_descriptor(const Json& json) {
  const Fields fields(
      json, "delta_rule descriptor",
      {"op", "dtype", "heads", "value_heads", "head_dim", "value_dim", "decay", "gate",
       "gate_bound", "state_dtype", "conv_taps", "out_norm", "norm_eps", "draft_tokens"});
  static_cast<void>(fields.choice("op", {"delta_rule", "kda"}));

  Descriptor descriptor;
  descriptor.heads = fields.integer("heads", kHeads);
  descriptor.value_heads = fields.integer("value_heads", kHeads, descriptor.heads);
  if (descriptor.value_heads % descriptor.heads != 0) {
    fields.invalid("value_heads",
                   fmt::format("give a multiple of \"heads\", {}", descriptor.heads));
  }
  descriptor.head_decay = fields.choice("decay", {"channel", "head"}) == "head";
  const bool bounded = fields.choice("gate", {"bounded", "softplus"}) == "bounded";
  descriptor.gate_bound =
      read_number_if(bounded, fields, "gate_bound", 1e-3, 1e3, 5, R"("gate": "bounded")");

  const std::string out_norm = fields.choice("out_norm", {"none", "sigmoid", "silu"});
  if (out_norm != "none") descriptor.out_norm = out_norm == "silu" ? kSiluGated : kSigmoidGated;
  descriptor.norm_eps = read_number_if(descriptor.out_norm != kNoNorm, fields, "norm_eps", 1e-20, 1,
                                       1e-6, R"(an "out_norm")");

  descriptor.dtype = fields.dtype();
  const std::string_view other_dtype = descriptor.dtype == ElementType::kBf16 ? "fp16" : "bf16";
  descriptor.float_state =
      fields.choice("state_dtype", {"fp32", name_of(descriptor.dtype)}, {other_dtype}) == "fp32";
  descriptor.head_dim = read_dim(fields, "head_dim", {});
  descriptor.value_dim = read_dim(fields, "value_dim", descriptor.head_dim);
  descriptor.conv_taps = read_count(fields, "conv_taps", kMaxConvTaps);
  if (descriptor.conv_taps == 1) {
    fields.unsupported("conv_taps", fmt::format("give 2 to {}, or 0 for none", kMaxConvTaps));
  }
  descriptor.draft_tokens = read_count(fields, "draft_tokens", kMaxDraftTokens);
  return descriptor;
}

Json canonical_json(const Descriptor& descriptor) {
  return {{"op", "delta_rule"},
          {"dtype", name_of(descriptor.dtype)},
          {"heads", descriptor.heads},
          {"value_heads", descriptor.value_heads},
          {"head_dim", descriptor.head_dim},
          {"value_dim", descriptor.value_dim},
          {"decay", descriptor.head_decay ? "head" : "channel"},
          {"gate", descriptor.gate_bound > 0 ? "bounded" : "softplus"},
          {"gate_bound", descriptor.gate_bound},
          {"state_dtype", descriptor.float_state ? "fp32" : name_of(descriptor.dtype)},
          {"conv_taps", descriptor.conv_taps},
          {"out_norm", kOutNormNames.at(descriptor.out_norm)},
          {"norm_eps", descriptor.norm_eps},
          {"draft_tokens", descriptor.draft_tokens}};
}

}  // namespace kiln::delta_rule
