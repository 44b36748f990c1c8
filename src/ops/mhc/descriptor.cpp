#include "ops/mhc/descriptor.h"

#include "mhc/params.h"

namespace kiln::mhc {

Descriptor parse_descriptor(const Json& json) {
  const Fields fields(json, "mhc descriptor",
                      {"op", "dtype", "hidden", "norm_eps", "streams", "single_pass",
                       "sinkhorn_rounds", "eps", "fp8_scales"});
  fields.expect("op", "mhc");
  if (fields.integer("streams", {.max = 64}, kStreams) != kStreams) {
    fields.unsupported("streams", "Kiln has kernels for 4");
  }
  Descriptor descriptor{residual::parse_row_format(fields), fields.boolean("single_pass", false),
                        fields.integer("sinkhorn_rounds", {.max = 100}, 20),
                        fields.number("eps", 1e-30, 1, 1e-6),
                        fields.choice("fp8_scales", {"none", "exact", "power_of_two"})};
  if (descriptor.casts_to_fp8() && descriptor.hidden % kScaleColumns != 0) {
    fields.invalid("hidden", "with \"fp8_scales\", give a multiple of 128");
  }
  return descriptor;
}

Json canonical_json(const Descriptor& descriptor) {
  Json json = residual::canonical_json("mhc", descriptor);
  json.update({{"streams", kStreams},
               {"single_pass", descriptor.single_pass},
               {"sinkhorn_rounds", descriptor.sinkhorn_rounds},
               {"eps", descriptor.eps},
               {"fp8_scales", descriptor.fp8_scales}});
  return json;
}

}  // namespace kiln::mhc
