// One token's stored blocks wait in registers while the queries pass over them, as many at a time
// as give each lane one logit: lane l has that of query l / kSlots and block l % kSlots.
#pragma once

#include "attn_res/params.h"
#include "attn_res/softmax.cuh"
#include "residual/team.cuh"

using kiln::attn_res::SummaryParams;
using RowTeam = Team<kHidden, kClusterBlocks>;
constexpr int kChunks = RowTeam::kChunks;
constexpr int kSlots = power_of_two_from(kMaxBlocks < 8 ? 8 : kMaxBlocks);
// With many chunks a thread, the blocks leave registers for only half as many.
constexpr int kLogits = kChunks > 2 ? 16 : 32;
constexpr int kQueriesTogether = kLogits / kSlots;

struct Blocks {
  uint4 chunks[kMaxBlocks][kChunks];

  KILN_DEVICE Blocks(const SummaryParams& params, u32 token) {
#pragma unroll
    for (int b = 0; b < kMaxBlocks; ++b) {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        chunks[b][i] = stream_chunk_if(b < params.block_count && RowTeam::has(i),
                                       params.blocks.at(token, b) + RowTeam::column(i));
      }
    }
  }

  KILN_DEVICE float squares(RowTeam& team) const {
    float terms[kSlots] = {};
#pragma unroll
    for (int b = 0; b < kMaxBlocks; ++b) {
#pragma unroll
      for (const uint4& bits : chunks[b]) add_dot(terms[b], unpack_chunk(bits), unpack_chunk(bits));
    }
    return team.sums(terms);
  }

  // With several chunks a thread, ptxas must not keep the blocks unpacked between their uses.
  // `zero` is one that it cannot know.
  KILN_DEVICE Chunk unpacked(int block, int chunk, u32 zero) {
    uint4& bits = chunks[block][chunk];
    if constexpr (kChunks > 1) bits = {bits.x ^ zero, bits.y ^ zero, bits.z ^ zero, bits.w ^ zero};
    return unpack_chunk(bits);
  }

  KILN_DEVICE float dots(RowTeam& team, const SummaryParams& params, int first) {
    float terms[kLogits] = {};
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      Chunk queries[kQueriesTogether];
#pragma unroll
      for (int q = 0; q < kQueriesTogether; ++q) {
        const float* query = params.queries.at(min(first + q, params.query_count - 1));
        queries[q] = load_floats_if(RowTeam::has(i), query + RowTeam::column(i));
      }
#pragma unroll
      for (int b = 0; b < kMaxBlocks; ++b) {
        const Chunk block = unpacked(b, i, params.block_count >> 16);
#pragma unroll
        for (int q = 0; q < kQueriesTogether; ++q)
          add_dot(terms[q * kSlots + b], block, queries[q]);
      }
    }
    return team.sums(terms);
  }

  KILN_DEVICE void store_averages(float share, const SummaryParams& params, u32 token, int first) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      Chunk averages[kQueriesTogether] = {};
#pragma unroll
      for (int b = 0; b < kMaxBlocks; ++b) {
        const Chunk block = unpacked(b, i, params.query_count >> 16);
#pragma unroll
        for (int q = 0; q < kQueriesTogether; ++q) {
          add_scaled(averages[q], from_lane(share, q * kSlots + b), block);
        }
      }
#pragma unroll
      for (int q = 0; q < kQueriesTogether; ++q) {
        store_chunk_if(first + q < params.query_count && RowTeam::has(i),
                       params.summaries.at(token, first + q) + RowTeam::column(i),
                       pack_chunk(averages[q]));
      }
    }
  }
};

KILN_DEVICE void summarize(const SummaryParams& params) {
  RowTeam team;
  join_kernel_chain();
  const u32 token = blockIdx.x / kClusterBlocks;
  const int slot = lane_index() % kSlots;
  Blocks blocks(params, token);
  const float factor = inverse_rms<kHidden>(blocks.squares(team), params.eps);

#pragma unroll 1
  for (int first = 0; first < params.query_count; first += kQueriesTogether) {
    const float logit = factor * blocks.dots(team, params, first);
    const Softmax<kSlots> softmax(slot < params.block_count ? logit : minus_infinity());
    const int query = first + lane_index() / kSlots;
    if (RowTeam::member() < kLogits && slot == 0 && query < params.query_count) {
      *params.lse.at(token, query) = softmax.lse;
    }
    blocks.store_averages(softmax.share, params, token, first);
  }
}
