// Summaries of up to eight blocks, on tensor cores. A cluster shares the columns, keeps 24 queries
// in its registers, and passes a run of tokens by them. Lane 4g + q loads chunk q of each of its
// warp's pieces of block g, and stores that of query g.
#include "attn_res/params.h"
#include "attn_res/softmax.cuh"
#include "residual/split_product.cuh"
#include "residual/team.cuh"

using namespace kiln::attn_res;

constexpr int kWarps = kThreads / 32;
constexpr int kQueryTiles = kTileQueries / 8;
constexpr int kSquaresStart = kTileQueries * kTileBlocks;
static_assert(kThreads >= kTileSums);

// Sums are by query, then block. The inboxes take turns: no block can send a third token's sums
// before all have finished reading the first's.
struct Scratch {
  u64 barriers[2];
  float of_warps[kWarps][kTileSums];
  float inboxes[2][kClusterBlocks][kTileSums];
  float shares[kSquaresStart];
};
__shared__ Scratch scratch;

KILN_DEVICE Barrier inbox_barrier(u32 round) {
  return {shared_address(&scratch.barriers[round % 2])};
}

KILN_DEVICE int rank() { return blockIdx.x % kClusterBlocks; }

KILN_DEVICE int column(int piece) {
  const int first_piece = (rank() * kWarps + threadIdx.x / 32) * kPieces;
  return (first_piece + piece) * kPieceColumns + lane_index() % 4 * kChunkElements;
}

struct Queries {
  SplitWeights tiles[kPieces][kQueryTiles];

  KILN_DEVICE Queries(const SummaryParams& params, int first) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
      for (int tile = 0; tile < kQueryTiles; ++tile) {
        const int query = first + 8 * tile + lane_index() / 4;
        tiles[piece][tile] =
            SplitWeights(load_floats_if(query < params.query_count && column(piece) < kHidden,
                                        params.queries.at(query) + column(piece)));
      }
    }
  }
};

struct Blocks {
  uint4 pieces[kPieces];

  KILN_DEVICE Blocks(const SummaryParams& params, int token, bool exists) {
    const int block = lane_index() / 4;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      pieces[piece] =
          stream_chunk_if(exists && block < params.block_count && column(piece) < kHidden,
                          params.blocks.at(token, block) + column(0) + piece * kPieceColumns);
    }
  }

  KILN_DEVICE void store_warp_sums(const Queries& queries) const {
    SplitSums dots[kQueryTiles];
    float squares = 0;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
      for (int tile = 0; tile < kQueryTiles; ++tile) {
        dots[tile].add(queries.tiles[piece][tile], pieces[piece]);
      }
      add_dot(squares, unpack_chunk(pieces[piece]), unpack_chunk(pieces[piece]));
    }
    float* sums = scratch.of_warps[threadIdx.x / 32];
#pragma unroll
    for (int tile = 0; tile < kQueryTiles; ++tile) {
      reinterpret_cast<float2*>(sums)[32 * tile + lane_index()] = {dots[tile].total(0),
                                                                   dots[tile].total(1)};
    }
    squares = sum_lanes<1, 4>(squares);
    if (lane_index() % 4 == 0) sums[kSquaresStart + lane_index() / 4] = squares;
  }

  KILN_DEVICE void store_averages(const SummaryParams& params, int token, int first_query) {
#pragma unroll
    for (uint4& bits : pieces) {
      bits = {transpose_matrix(bits.x), transpose_matrix(bits.y), transpose_matrix(bits.z),
              transpose_matrix(bits.w)};
    }
    const int query = first_query + lane_index() / 4;
    Element* row = params.summaries.at(token, query) + column(0);
#pragma unroll 1
    for (int tile = 0; tile < kQueryTiles; ++tile) {
      const float2 shares = reinterpret_cast<float2*>(scratch.shares)[32 * tile + lane_index()];
      const SplitPair split(shares.x, shares.y);
      const auto average = [&](u32 pair) {
        SplitSums sums;
        sums.add(split, pair);
        return pack(sums.total(0), sums.total(1));
      };
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const uint4& bits = pieces[piece];
        store_chunk_if(query + 8 * tile < params.query_count && column(piece) < kHidden,
                       row + piece * kPieceColumns,
                       {average(bits.x), average(bits.y), average(bits.z), average(bits.w)});
      }
      row += 8 * params.summaries.row_stride;
    }
  }
};

KILN_DEVICE void send_block_sums(u32 round) {
  if (threadIdx.x == 0) inbox_barrier(round).arrive_expecting(sizeof scratch.inboxes[0]);
  if (threadIdx.x >= kTileSums) return;
  float sum = 0;
#pragma unroll
  for (const auto& of_warp : scratch.of_warps) sum += of_warp[threadIdx.x];
  const u32 address = shared_address(&scratch.inboxes[round % 2][rank()][threadIdx.x]);
#pragma unroll
  for (int to = 0; to < kClusterBlocks; ++to) send_to_block(to, address, sum, inbox_barrier(round));
}

KILN_DEVICE void store_shares(const SummaryParams& params, u32 round, int token, int first_query) {
  if (threadIdx.x >= kSquaresStart) return;
  inbox_barrier(round).wait(round / 2 % 2);
  const int block = threadIdx.x % kTileBlocks, query = first_query + threadIdx.x / kTileBlocks;
  float dot = 0, squares = 0;
#pragma unroll
  for (const auto& of_block : scratch.inboxes[round % 2]) {
    dot += of_block[threadIdx.x];
    squares += of_block[kSquaresStart + block];
  }
  const float logit = dot * inverse_rms<kHidden>(squares, params.eps);
  const Softmax<kTileBlocks> softmax(block < params.block_count ? logit : minus_infinity());
  scratch.shares[threadIdx.x] = softmax.share;
  if (rank() == 0 && block == 0 && query < params.query_count) {
    *params.lse.at(token, query) = softmax.lse;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) __cluster_dims__(kClusterBlocks, 1, 1)
    attn_res_summary_mma(const __grid_constant__ SummaryParams params) {
  if (threadIdx.x < 2) inbox_barrier(threadIdx.x).init(1);
  publish_barriers();
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  join_kernel_chain();
  const int first_token = blockIdx.x / kClusterBlocks * params.cluster_tokens;
  const int end = min(first_token + params.cluster_tokens, params.tokens);

  u32 round = 0;
#pragma unroll 1
  for (int first_query = 0; first_query < params.query_count; first_query += kTileQueries) {
    Blocks next(params, first_token, true);
    const Queries queries(params, first_query);
    if (round == 0) asm volatile("barrier.cluster.wait;" ::: "memory");
#pragma unroll 1
    for (int token = first_token; token < end; ++token, ++round) {
      Blocks blocks = next;
      next = Blocks(params, token + 1, token + 1 < end);
      if constexpr (kPrefetchTokens > 0) {
        const int block = lane_index() / 4;
        if (token + kPrefetchTokens < end && block < params.block_count && column(0) < kHidden &&
            lane_index() % 4 == 0) {
          prefetch_to_l2(params.blocks.at(token + kPrefetchTokens, block) + column(0));
        }
      }
      blocks.store_warp_sums(queries);
      __syncthreads();
      send_block_sums(round);
      store_shares(params, round, token, first_query);
      __syncthreads();
      blocks.store_averages(params, token, first_query);
    }
  }
}
