// The caller's checked tensors, as the kernels take them.
#pragma once

#include <kiln/attention.h>

#include "attention/params.h"
#include "ops/attention/descriptor.h"

namespace kiln::attention {

// [tokens, heads, ...], or with `paged` [pages, tokens, heads, ...]. NULL gives null data.
HeadTensor head_tensor(const DLTensor* tensor, bool paged = false);

// Every query is left to the decode kernel.
Batch batch_of(const Descriptor& descriptor, const kiln_attention_args& args);

Inputs inputs_of(const Descriptor& descriptor, const kiln_attention_args& args);
Scoring scoring_of(const Descriptor& descriptor, const kiln_attention_args& args);
Output output_of(const Descriptor& descriptor, const kiln_attention_args& args);

}  // namespace kiln::attention
