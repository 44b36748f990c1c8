#pragma once

#include "render/kernel_spec.h"
#include "support/json.h"

namespace kiln::row_gather {

struct Descriptor {
  ElementType dtype = ElementType::kBf16;
  Format table_format = Format::kElement;
  int heads = 0;  // rows of each token
  int head_dim = 0;
  int ngram = 0;  // the most tokens that a head hashes; 0: the caller gives indices

  [[nodiscard]] bool is_fp8() const { return table_format != Format::kElement; }
  [[nodiscard]] int chunk_values() const { return is_fp8() ? 16 : 8; }
  [[nodiscard]] int row_chunks() const { return head_dim / chunk_values(); }
};

Descriptor parse_descriptor(const Json& json);
Json canonical_json(const Descriptor& descriptor);

}  // namespace kiln::row_gather
