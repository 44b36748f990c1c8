#include "ops/short_conv/descriptor.h"

#include "descriptor/fields.h"

namespace kiln::short_conv {

Descriptor parse_descriptor(const Json& json) {
  const Fields fields(json, "short_conv descriptor",
                      {"op", "dtype", "channels", "taps", "activation"});
  fields.expect("op", "short_conv");

  Descriptor descriptor;
  descriptor.channels = fields.integer("channels", {.max = 1 << 20});
  descriptor.taps = fields.integer("taps", {.max = 1 << 16}, 4);
  descriptor.silu = fields.choice("activation", {"silu", "none"}) == "silu";
  descriptor.dtype = fields.dtype();
  // A thread holds a window of 16-byte vectors in registers.
  if (descriptor.channels % 8 != 0) fields.unsupported("channels", "give a multiple of 8");
  if (descriptor.taps < 2 || descriptor.taps > 8) fields.unsupported("taps", "give 2 to 8");
  return descriptor;
}

Json canonical_json(const Descriptor& descriptor) {
  return {{"op", "short_conv"},
          {"dtype", name_of(descriptor.dtype)},
          {"channels", descriptor.channels},
          {"taps", descriptor.taps},
          {"activation", descriptor.silu ? "silu" : "none"}};
}

}  // namespace kiln::short_conv
