// The arguments of the attention residuals' kernels, shared by host and device.
#pragma once

#include "residual/rows.h"

namespace kiln::attn_res {

using residual::ElementRows;
using residual::Rows;

struct MergeParams {
  ElementRows prefix;
  ElementRows y;
  ElementRows blocks;       // or the summary, as one block
  Rows<float> block_logit;  // the summary's LSE; without it, logits come from the query
  const float* query;
  const unsigned short* norm_weight;
  ElementRows out;
  int block_count;
  bool restart;
  float eps;
};

struct SummaryParams {
  ElementRows blocks;
  Rows<float> queries;  // a query in the place of each token
  ElementRows summaries;
  Rows<float> lse;
  int block_count;
  int query_count;
  float eps;
};

}  // namespace kiln::attn_res
