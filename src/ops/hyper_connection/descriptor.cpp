#include "ops/hyper_connection/descriptor.h"

#include "hyper_connection/params.h"

namespace kiln::hyper_connection {

Descriptor parse_descriptor(const Json& json) {
  const Fields fields(
      json, "hyper_connection descriptor",
      {"op", "dtype", "hidden", "norm_eps", "streams", "rank", "zero_centered_norm"});
  fields.expect("op", "hyper_connection");
  if (fields.integer("streams", {.max = 64}, kStreams) != kStreams) {
    fields.unsupported("streams", "Kiln has kernels for 4");
  }
  // Whole panels, and few enough that a thread's registers hold its share of all of them.
  const int rank = fields.integer("rank", {.max = 65536});
  if (rank % 64 != 0 || rank > 320) fields.unsupported("rank", "give a multiple of 64 up to 320");
  return {residual::parse_row_format(fields), rank, fields.boolean("zero_centered_norm", true)};
}

Json canonical_json(const Descriptor& descriptor) {
  Json json = residual::canonical_json("hyper_connection", descriptor);
  json.update({{"streams", kStreams},
               {"rank", descriptor.rank},
               {"zero_centered_norm", descriptor.zero_centered_norm}});
  return json;
}

}  // namespace kiln::hyper_connection
