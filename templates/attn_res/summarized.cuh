// The merge of a running sum with one query's summary. With only two rows, their three products
// give the norm of any mix of them. So every load is issued at once, and the team adds up once.
#pragma once

#include "attn_res/params.h"
#include "residual/team.cuh"

using kiln::attn_res::MergeParams;
using RowTeam = Team<kHidden, kClusterBlocks>;
constexpr int kChunks = RowTeam::kChunks;

struct Products {
  float prefix_query;
  float prefix_prefix;
  float prefix_summary;
  float summary_summary;
};

// The factors of the running sum and of the summary in `out`, but for the norm's weight.
KILN_DEVICE float2 mix_factors(const Products& products, float lse, const MergeParams& params) {
  const float logit =
      products.prefix_query * inverse_rms<kHidden>(products.prefix_prefix, params.eps);
  const float a = sigmoid(logit - lse), b = sigmoid(lse - logit);
  if (params.norm_weight == nullptr) return {a, b};
  const float squares = a * a * products.prefix_prefix + 2 * a * b * products.prefix_summary +
                        b * b * products.summary_summary;
  const float factor = inverse_rms<kHidden>(fmaxf(squares, 0), params.eps);
  return {a * factor, b * factor};
}

KILN_DEVICE void merge_summary(const MergeParams& params) {
  const u32 token = blockIdx.x / kClusterBlocks;
  const bool adds = params.y.data != nullptr, normalizes = params.norm_weight != nullptr;
  uint4 prefix[kChunks], y[kChunks], summary[kChunks], norm_weight[kChunks];
  Chunk query[kChunks];
  join_kernel_chain();
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const bool has = RowTeam::has(i);
    const int column = RowTeam::column(i);
    prefix[i] = stream_chunk_if(has && !params.restart, params.prefix.at(token) + column);
    y[i] = stream_chunk_if(has && adds, params.y.at(token) + column);
    summary[i] = stream_chunk_if(has, params.blocks.at(token) + column);
    query[i] = load_floats_if(has, params.query + column);
    if (kBlocksPerSm == 1)
      norm_weight[i] = load_chunk_if(has && normalizes, params.norm_weight + column);
  }
  const float lse = *params.summary_lse.at(token);
  RowTeam team;

  float terms[4] = {};
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    Chunk sum = unpack_chunk(prefix[i]);
    add_scaled(sum, 1, unpack_chunk(y[i]));
    prefix[i] = pack_chunk(sum);
    store_chunk_if(RowTeam::has(i) && adds, params.prefix.at(token) + RowTeam::column(i),
                   prefix[i]);
    const Chunk rounded = unpack_chunk(prefix[i]), other = unpack_chunk(summary[i]);
    add_dot(terms[0], rounded, query[i]);
    add_dot(terms[1], rounded, rounded);
    add_dot(terms[2], rounded, other);
    add_dot(terms[3], other, other);
  }
  // Among other blocks, registers count for more than this trip's latency.
#pragma unroll
  for (int i = 0; kBlocksPerSm > 1 && i < kChunks; ++i) {
    norm_weight[i] =
        load_chunk_if(RowTeam::has(i) && normalizes, params.norm_weight + RowTeam::column(i));
  }
  const float sums = team.sums(terms);
  const float2 factors =
      mix_factors({from_lane(sums, 0), from_lane(sums, 1), from_lane(sums, 2), from_lane(sums, 3)},
                  lse, params);

#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    Chunk row = scaled(factors.x, unpack_again(prefix[i]));
    add_scaled(row, factors.y, unpack_again(summary[i]));
    if (normalizes) row = product(row, unpack_chunk(norm_weight[i]));
    store_chunk_if(RowTeam::has(i), params.out.at(token) + RowTeam::column(i), pack_chunk(row));
  }
}
