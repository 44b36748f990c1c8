#pragma once

#include <string>
#include <vector>

#include "ops/mla/descriptor.h"
#include "reference/attention_workload.h"

namespace kiln::reference {

// A row's "batch": [{"count", "q", "kv"}], and its "options", which are named as the members below.
// Under sparse attention each query lists a random choice of the keys up to its own, and of an
// extra cache the last ones. An option that a descriptor has no use for is ignored.
struct MlaWorkload {
  std::vector<Request> requests;

  // "separate"; "fused", both parts in one row; or "transposed", separate and head-major.
  std::string q_layout;
  std::string out_layout;  // "compact", "strided" or "transposed"; the LSE follows it
  // "fused", all parts in one row, as engines have them; or "separate", with gaps between pages.
  std::string kv_layout;
  // "normal"; "growing", whose maximum keeps rising along the keys; "negative", all far below 0.
  std::string logits;
  std::string scales;  // where an FP8 cache's one scale is: "device", "cpu" or "none"
  bool lse = false;
  bool int64_table = false;  // which also has gaps between its rows
  // The rows of the indices have gaps between them, and hold skipped entries of every kind
  // anywhere. Every fifth lists nothing.
  bool awkward_indices = false;
  bool far = false;       // the keys lie past byte 2^32, which takes 5 to 10 GB
  int padded_tokens = 0;  // NaN queries that belong to no request, or that list nothing
  int spare_kv = 0;       // room for a redraw to lengthen a request by this many keys
  float scale = 0;
  // Positions are int32 with gaps between them, and the table has 16 bits and gaps. Otherwise they
  // are int64 and float32.
  bool narrow_rope = false;
  float q_norm_eps = 0;

  // Then the inputs are whole numbers, whose products are exact.
  [[nodiscard]] bool exact() const { return logits != "normal"; }

  // A sparse run reports the same tokens, but no requests.
  [[nodiscard]] Limits limits() const;
};

MlaWorkload parse_mla_workload(const Json& workload);

std::vector<Json> mla_edge_workloads(const mla::Descriptor& descriptor);

}  // namespace kiln::reference
