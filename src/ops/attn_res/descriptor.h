#pragma once

#include "ops/residual/common.h"

namespace kiln::attn_res {

struct Descriptor : residual::RowFormat {};

struct SummaryDescriptor : residual::RowFormat {
  int max_blocks = 0;
};

Descriptor parse_descriptor(const Json& json);
SummaryDescriptor parse_summary_descriptor(const Json& json);

Json canonical_json(const Descriptor& descriptor);
Json canonical_json(const SummaryDescriptor& descriptor);

}  // namespace kiln::attn_res
