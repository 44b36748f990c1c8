// One token's softmax over its sources, online, kSourcesInFlight at a time. Source 0 is the running
// sum. Each source is read once, and waits in registers while the team adds up its logit.
#pragma once

#include "attn_res/params.h"
#include "residual/norm.cuh"

using kiln::attn_res::MergeParams;
using RowTeam = Team<kHidden, kClusterBlocks>;
constexpr int kChunks = RowTeam::kChunks;

struct Sources {
  uint4 chunks[kSourcesInFlight][kChunks];
  Chunk query[kChunks];  // read anew from L1 with each group, which frees its registers in between

  // Those past the last are zeros, as is a running sum that restarts.
  KILN_DEVICE void load(const MergeParams& params, u32 token, int first) {
#pragma unroll
    for (int s = 0; s < kSourcesInFlight; ++s) {
      const bool is_prefix = s == 0 && first == 0;
      const bool exists = is_prefix ? !params.restart : first + s <= params.block_count;
      const Element* row =
          is_prefix ? params.prefix.at(token) : params.blocks.at(token, first + s - 1);
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        chunks[s][i] = stream_chunk_if(exists && RowTeam::has(i), row + RowTeam::column(i));
      }
    }
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      query[i] = load_floats_if(RowTeam::has(i), params.query + RowTeam::column(i));
    }
  }

  KILN_DEVICE void add_y(const uint4 (&y)[kChunks], const MergeParams& params, u32 token) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      Chunk sum = unpack_chunk(chunks[0][i]);
      add_scaled(sum, 1, unpack_chunk(y[i]));
      chunks[0][i] = pack_chunk(sum);
      store_chunk_if(RowTeam::has(i), params.prefix.at(token) + RowTeam::column(i), chunks[0][i]);
    }
  }

  // Lane 2s gets the logit of source s.
  KILN_DEVICE float logits(RowTeam& team, const MergeParams& params) const {
    float terms[2 * power_of_two_from(kSourcesInFlight)] = {};
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
#pragma unroll
      for (int s = 0; s < kSourcesInFlight; ++s) {
        const Chunk source = unpack_chunk(chunks[s][i]);
        add_dot(terms[2 * s], source, query[i]);
        add_dot(terms[2 * s + 1], source, source);
      }
    }
    const float sum = team.sums(terms);
    return sum * inverse_rms<kHidden>(__shfl_xor_sync(kAllLanes, sum, 1), params.eps);
  }
};

// Keeps DRAM busy while the team adds up.
KILN_DEVICE void prefetch_blocks(const MergeParams& params, u32 token, int first, int count) {
  if (lane_index() % 8 != 0) return;  // a line holds eight chunks
#pragma unroll 1
  for (int block = first; block < min(first + count, params.block_count); ++block) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (RowTeam::has(i)) prefetch_to_l2(params.blocks.at(token, block) + RowTeam::column(i));
    }
  }
}

struct Average {
  float largest = kLowestFloat;
  float weight = 0;  // relative to exp(largest), as is the row
  Chunk row[kChunks] = {};

  KILN_DEVICE void add(Sources& sources, const float (&logits)[kSourcesInFlight]) {
    const float before = largest;
#pragma unroll
    for (const float logit : logits) largest = fmaxf(largest, logit);
    rescale(fast_exp2((before - largest) * kLog2E));
#pragma unroll
    for (int s = 0; s < kSourcesInFlight; ++s) {
      const float share = fast_exp2((logits[s] - largest) * kLog2E);
      weight += share;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        add_scaled(row[i], share, unpack_again(sources.chunks[s][i]));
      }
    }
  }

  KILN_DEVICE void rescale(float factor) {
    weight *= factor;
#pragma unroll
    for (Chunk& chunk : row) chunk = scaled(factor, chunk);
  }
};

template <bool kFirst>
KILN_DEVICE void add_sources(Average& average, RowTeam& team, const MergeParams& params,
                             int first) {
  const u32 token = blockIdx.x / kClusterBlocks;
  const bool adds = kFirst && params.y.data != nullptr;
  uint4 y[kChunks];
#pragma unroll
  for (int i = 0; kFirst && i < kChunks; ++i) {
    y[i] = stream_chunk_if(adds && RowTeam::has(i), params.y.at(token) + RowTeam::column(i));
  }
  Sources sources;
  sources.load(params, token, first);
  if constexpr (kPrefetchRows > 0) {
    const int next = first + kSourcesInFlight - 1;
    prefetch_blocks(params, token, kFirst ? next : next + kPrefetchRows - kSourcesInFlight,
                    kFirst ? kPrefetchRows : kSourcesInFlight);
  }
  if (adds) sources.add_y(y, params, token);

  const float in_lanes = sources.logits(team, params);
  float logits[kSourcesInFlight];
#pragma unroll
  for (int s = 0; s < kSourcesInFlight; ++s) {
    const float logit = from_lane(in_lanes, 2 * s);
    logits[s] = first + s <= params.block_count ? logit : minus_infinity();
  }
  average.add(sources, logits);
}

KILN_DEVICE void merge(const MergeParams& params) {
  RowTeam team;
  join_kernel_chain();
  if (blockIdx.x < kClusterBlocks) prefetch_norm_weight<kHidden>(params.norm_weight);

  Average average;
  add_sources<true>(average, team, params, 0);
#pragma unroll 1
  for (int first = kSourcesInFlight; first <= params.block_count; first += kSourcesInFlight) {
    add_sources<false>(average, team, params, first);
  }
  average.rescale(fast_reciprocal(average.weight));
  store_normalized(team, average.row, params.norm_weight, params.eps,
                   params.out.at(blockIdx.x / kClusterBlocks));
}
