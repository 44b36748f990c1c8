#pragma once

#include <kiln/residual.h>

#include "ops/attn_res/descriptor.h"

namespace kiln::attn_res {

// These check the tensors against the descriptor and each other, and return the batch's size.
Limits validate_arguments(const Descriptor& descriptor, const kiln_attn_res_args& args, int device);
Limits validate_arguments(const SummaryDescriptor& descriptor,
                          const kiln_attn_res_summary_args& args, int device);

}  // namespace kiln::attn_res
