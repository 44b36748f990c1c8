// The thin down projection on Hopper. A block takes kBlockOutputs outputs over one whole stream,
// and asks for all that it needs at once. The tokens come first, so they are weighed by the time
// that the weights are there.
#include "hyper_connection/thin.cuh"
#include "residual/bulk_copy.cuh"

constexpr int kPieces = ceil_div(kHidden / kPieceColumns, kWarps);  // of one warp
constexpr int kRowBytes = 2 * kHidden;

// Shared memory's rows: the weights, the norm's weight, a group's streams, and its y.
constexpr int kNormRow = kBlockOutputs;
constexpr int kStreamRows = kNormRow + 1;
constexpr int kYRows = kStreamRows + kGroupTokens;
static_assert((kYRows + kGroupTokens) * row_pitch(kHidden) == kSharedBytes);

KILN_DEVICE int chunk_of(int piece) {
  return (piece * kWarps + threadIdx.x / 32) * 4 + lane_index() % 4;
}

// Zeros unless `wanted`: idle lanes would take as much of shared memory's time as the others.
KILN_DEVICE uint4 load_piece_if(bool wanted, int row, int piece) {
  const bool whole = (piece + 1) * kWarps * kPieceColumns <= kHidden;
  const auto* chunks = reinterpret_cast<const uint4*>(dynamic_shared + row * row_pitch(kHidden));
  return wanted && (whole || chunk_of(piece) * kChunkElements < kHidden) ? chunks[chunk_of(piece)]
                                                                         : uint4{};
}

KILN_DEVICE int own_stream() { return blockIdx.x % kStreams; }
KILN_DEVICE int first_place() { return blockIdx.x / kStreams * kBlockOutputs; }

// Null where the place holds no product.
KILN_DEVICE const Element* weight_row(const Params& params, int row) {
  const int place = first_place() + row;
  const ElementRows& weight = place < kRank ? params.down_weight : params.inject_weight;
  if (row >= kBlockOutputs || place >= kFactorPlace || weight.data == nullptr) return nullptr;
  return weight.at(place < kRank ? place : place - kRank) + own_stream() * kHidden;
}

// For a whole warp, of which each lane with a `source` copies a row.
KILN_DEVICE void copy_rows(int row, const Element* source, Barrier full, u64 policy) {
  const int rows = __popc(__ballot_sync(kAllLanes, source != nullptr));
  if (lane_index() == 0) full.arrive_expecting(rows * kRowBytes);
  __syncwarp();
  if (source == nullptr) return;
  copy_bytes(shared_address(dynamic_shared) + row * row_pitch(kHidden), source, kRowBytes, full,
             policy);
}

KILN_DEVICE void request_group(const Params& params, int first_token, Barrier full) {
  // Blocks start at different rows, or all would ask L2 for the same lines at once.
  const int index = (lane_index() + blockIdx.x / kStreams % (2 * kGroupTokens)) % 32;
  const int row = kNormRow + index;
  const int token = first_token + (index - 1) % kGroupTokens;
  const Element* source = nullptr;
  if (row == kNormRow) {
    if (first_token == 0) source = params.norm_weight + own_stream() * kHidden;
  } else if (token < params.tokens && row < kYRows) {
    source = params.streams.at(token, own_stream());
  } else if (token < params.tokens && row < kYRows + kGroupTokens && params.y.data != nullptr) {
    source = params.y.at(token);
  }
  copy_rows(row, source, full, kEvictNormal);
}

// Lane 4g + q has token g of the group.
struct Operands {
  uint4 pieces[kPieces];
  float squares = 0;

  KILN_DEVICE Operands(bool exists, bool combines, float inject) {
    const int g = lane_index() / 4;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece)
      pieces[piece] = load_piece_if(exists, kStreamRows + g, piece);
    if (combines) {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        pieces[piece] = combine(pieces[piece], inject, load_piece_if(exists, kYRows + g, piece));
      }
    }
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      pieces[piece] = weigh(pieces[piece], load_piece_if(exists, kNormRow, piece), squares);
    }
    squares = sum_lanes<1, 4>(squares);
  }
};

KILN_DEVICE void multiply(WarpSums<kGroupTokens>& shared, const Operands& operands) {
  const int g = lane_index() / 4, q = lane_index() % 4;
  float sums[2][4] = {};  // two chains, for half the latency
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    multiply_piece(sums[piece % 2],
                   {load_piece_if(g < kBlockOutputs, g, piece),
                    load_piece_if(g + 8 < kBlockOutputs, g + 8, piece)},
                   operands.pieces[piece]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) shared[2 * q + i % 2][g + 8 * (i / 2)] = sums[0][i] + sums[1][i];
  if (q == 0) shared[g][kThinOutputs] = operands.squares;
}

// Half of an SM's registers are left to a block of the up projection.
extern "C" __global__ void __launch_bounds__(kThreads, 2)
    hyper_connection_down_bulk(const __grid_constant__ Params params) {
  static_assert(kThreads >= kGroupTokens * kThinOutputs && kBlockOutputs <= kThinOutputs);
  __shared__ WarpSums<kGroupTokens> of_warps[kWarps];
  __shared__ u64 barriers[2];
  const Barrier group_full{shared_address(&barriers[0])},
      weights_full{shared_address(&barriers[1])};
  const bool loads = warp_index() == kWarps - 1;
  if (threadIdx.x < 2) Barrier{shared_address(&barriers[threadIdx.x])}.init(1);
  publish_barriers();
  join_kernel_chain();

  // The thread weighs token g of each group, and adds up one result of token `slot`.
  const int g = lane_index() / 4, slot = threadIdx.x / kThinOutputs,
            row = threadIdx.x % kThinOutputs;
  const int place = first_place() + row;
  const bool combines = params.y.data != nullptr;
  const auto injects_of = [&](int first_token) {
    const auto of = [&](int token) {
      return combines && token < params.tokens ? params.inject.at(token)[own_stream()] : 0;
    };
    return float2{of(first_token + g), of(first_token + slot)};
  };
  float2 next_injects = injects_of(0);  // ahead of the weights, behind which they would queue
  if (loads) {
    request_group(params, 0, group_full);
    copy_rows(lane_index(), weight_row(params, lane_index()), weights_full, kEvictFirst);
  }

#pragma unroll 1
  for (int first = 0; first < params.tokens; first += kGroupTokens) {
    const auto [inject, slot_inject] = next_injects;
    next_injects = injects_of(first + kGroupTokens);
    group_full.wait(first / kGroupTokens % 2);
    const Operands operands(first + g < params.tokens, combines, inject);
    __syncthreads();
    if (loads && first + kGroupTokens < params.tokens) {
      request_group(params, first + kGroupTokens, group_full);
    }
    weights_full.wait(0);
    multiply(of_warps[threadIdx.x / 32], operands);
    __syncthreads();

    const bool exists = slot < kGroupTokens && first + slot < params.tokens;
    if (!exists || row >= kBlockOutputs || place >= kOutputs) continue;
    partials_of(params, first + slot, own_stream())[place] =
        add_up(of_warps, slot, row, place, slot_inject, params.norm_eps);
  }
}
