#include "ops/mamba/descriptor.h"

#include <fmt/format.h>

#include <bit>

#include "descriptor/fields.h"

namespace kiln::mamba {
namespace {

constexpr Fields::Range kSizes{.max = 1 << 20};
// Kernels index a slot's values with an int.
constexpr int kMaxChannels = 1 << 17;
// One block holds a group in registers.
constexpr int kMaxNormWidth = 1 << 15;

int read_state_dim(const Fields& fields, int least, int most, int fallback) {
  const int state_dim = fields.integer("state_dim", kSizes, fallback);
  if (state_dim < least || state_dim > most || !std::has_single_bit<unsigned>(state_dim)) {
    fields.unsupported("state_dim", fmt::format("give a power of two from {} to {}", least, most));
  }
  return state_dim;
}

void refuse_fields(const Fields& fields, Fields::Names names, std::string_view remedy) {
  for (const std::string_view name : names) {
    if (fields.find(name) != nullptr) fields.invalid(name, remedy);
  }
}

void read_mamba1(const Fields& fields, Descriptor& descriptor) {
  refuse_fields(fields, {"heads", "head_dim", "groups", "norm_groups"},
                R"(leave it out: version 1 has only "channels" and "state_dim")");
  descriptor.heads = fields.integer("channels", kSizes);
  if (descriptor.heads % 32 != 0 || descriptor.heads > kMaxChannels) {
    fields.unsupported("channels", fmt::format("give a multiple of 32 up to {}", kMaxChannels));
  }
  descriptor.state_dim = read_state_dim(fields, 8, 64, 16);
}

void read_mamba2(const Fields& fields, Descriptor& descriptor) {
  refuse_fields(fields, {"channels"}, R"(leave it out: version 2 has "heads" and "head_dim")");
  descriptor.heads = fields.integer("heads", kSizes);
  descriptor.head_dim = fields.integer("head_dim", kSizes, 64);
  descriptor.groups = fields.integer("groups", kSizes, 1);
  descriptor.norm_groups = fields.integer("norm_groups", {.min = 0, .max = kSizes.max}, 0);
  if (descriptor.heads % descriptor.groups != 0) {
    fields.invalid("groups", fmt::format("give a divisor of the {} heads", descriptor.heads));
  }
  if (descriptor.norm_groups > 0 && descriptor.heads % descriptor.norm_groups != 0) {
    fields.invalid("norm_groups",
                   fmt::format("give 0, or a divisor of the {} heads", descriptor.heads));
  }
  if (descriptor.head_dim % 16 != 0 || descriptor.head_dim > 256) {
    fields.unsupported("head_dim", "give a multiple of 16 up to 256");
  }
  if (descriptor.channels() > kMaxChannels) {
    fields.unsupported("heads", fmt::format("keep heads * head_dim within {}", kMaxChannels));
  }
  if (descriptor.norm_groups > 0 &&
      descriptor.channels() / descriptor.norm_groups > kMaxNormWidth) {
    fields.unsupported("norm_groups", fmt::format("keep each within {} channels", kMaxNormWidth));
  }
  descriptor.state_dim = read_state_dim(fields, 16, 256, 128);
}

}  // namespace

Descriptor parse_descriptor(const Json& json) {
  const Fields fields(json, "mamba descriptor",
                      {"op", "version", "dtype", "channels", "heads", "head_dim", "groups",
                       "state_dim", "state_dtype", "gate", "norm_groups"});
  fields.expect("op", "mamba");

  Descriptor descriptor;
  descriptor.version = fields.integer("version", {.max = 100});
  if (descriptor.version > 2) fields.unsupported("version", "give 1 or 2");
  (descriptor.version == 1 ? read_mamba1 : read_mamba2)(fields, descriptor);
  descriptor.gate = fields.boolean("gate", false);
  descriptor.dtype = fields.dtype();
  descriptor.float_state = fields.choice("state_dtype", {"fp32", name_of(descriptor.dtype)},
                                         {"bf16", "fp16", "fp8_e4m3", "fp8_e5m2"}) == "fp32";
  return descriptor;
}

Json canonical_json(const Descriptor& descriptor) {
  Json json = {{"op", "mamba"},
               {"version", descriptor.version},
               {"dtype", name_of(descriptor.dtype)},
               {"state_dim", descriptor.state_dim},
               {"state_dtype", descriptor.float_state ? "fp32" : name_of(descriptor.dtype)},
               {"gate", descriptor.gate}};
  if (descriptor.version == 1) {
    json["channels"] = descriptor.channels();
  } else {
    json["heads"] = descriptor.heads;
    json["head_dim"] = descriptor.head_dim;
    json["groups"] = descriptor.groups;
    json["norm_groups"] = descriptor.norm_groups;
  }
  return json;
}

}  // namespace kiln::mamba
