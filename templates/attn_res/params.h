// The arguments of the attention residuals' kernels, shared by host and device.
#pragma once

#include "residual/rows.h"

namespace kiln::attn_res {

using residual::ElementRows;
using residual::Rows;

struct MergeParams {
  ElementRows prefix;
  ElementRows y;
  ElementRows blocks;  // or the summary
  Rows<float> summary_lse;
  const float* query;
  const unsigned short* norm_weight;
  ElementRows out;
  int block_count;
  bool restart;
  float eps;
};

// The tile of summary_mma.cu, which has a thread for each logit and each block's squares.
constexpr int kTileBlocks = 8;
constexpr int kTileQueries = 24;
constexpr int kTileSums = (kTileQueries + 1) * kTileBlocks;

struct SummaryParams {
  ElementRows blocks;
  Rows<float> queries;  // a query in the place of each token
  ElementRows summaries;
  Rows<float> lse;
  int block_count;
  int query_count;
  int tokens;
  int cluster_tokens;  // that one cluster of summary_mma.cu takes
  float eps;
};

}  // namespace kiln::attn_res
