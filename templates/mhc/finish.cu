// Adds up the slices' partial sums, in a fixed order. The first blocks turn them into coefficients.
// Each of the others writes one token's `out`, which needs only `pre` and so never waits for
// Sinkhorn. Where the first kernel normalises `out`, each instead does what one of its blocks left.
#include "mhc/cast.cuh"
#include "mhc/out_norm.cuh"
#include "mhc/sinkhorn.cuh"
#include "residual/norm.cuh"

using namespace kiln::mhc;
using RowTeam = Team<kHidden>;

constexpr int kQuads = kPartialFloats / 4;
constexpr int kSquaresQuad = kQuads - 1;

// Four logits of a token. Quad 0 is pre's, 1 is post's, and the next four are comb's rows.
struct Quad {
  float scale;
  float4 bias;

  KILN_DEVICE Quad(const Params& params, int quad)
      : scale(params.scale[min(quad, 2)]),
        bias(reinterpret_cast<const float4*>(params.bias)[quad]) {}

  KILN_DEVICE float4 logits(float4 sums, float squares, const Params& params) const {
    const float factor = scale * inverse_rms<kStreams * kHidden>(squares, params.norm_eps);
    return {fmaf(sums.x, factor, bias.x), fmaf(sums.y, factor, bias.y),
            fmaf(sums.z, factor, bias.z), fmaf(sums.w, factor, bias.w)};
  }
};

KILN_DEVICE float4 gates(float4 logits, float factor, float offset) {
  const auto gate = [&](float logit) { return fmaf(sigmoid(logit), factor, offset); };
  return {gate(logits.x), gate(logits.y), gate(logits.z), gate(logits.w)};
}

// kLanes neighbouring lanes take a token, and lane l of them gets quad l % 8.
template <int kLanes>
KILN_DEVICE float4 sum_partials(const Params& params, i64 token) {
  constexpr int kSpacing = kLanes / 8;
  constexpr int kBatch = kSinglePass && kLanes < 16 ? 8 : kLanes / 2;  // loads in flight
  const int quad = min(lane_index() % 8, kSquaresQuad);
  const float4* partials =
      reinterpret_cast<const float4*>(params.partials) + token * kSlices * kQuads;
  float4 sum{};
#pragma unroll 1
  for (int first = lane_index() % kLanes / 8; first < kSlices; first += kBatch * kSpacing) {
    float4 terms[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      terms[i] = partials[min(first + i * kSpacing, kSlices - 1) * kQuads + quad];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      add_to(sum, first + i * kSpacing < kSlices ? terms[i] : float4{});
    }
  }
#pragma unroll
  for (int distance = 8; distance < kLanes; distance *= 2) {
    const auto other = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
    add_to(sum, {other(sum.x), other(sum.y), other(sum.z), other(sum.w)});
  }
  return sum;
}

KILN_DEVICE void write_coefficients(const Params& params) {
  const int lane = lane_index() % kTokenLanes;
  const Quad quad(params, min(lane % 8, kSquaresQuad - 1));
  join_kernel_chain();
  const int token = (blockIdx.x * kThreads + threadIdx.x) / kTokenLanes;
  if (__shfl_sync(kAllLanes, token, 0) >= params.tokens) return;
  const float4 sums = sum_partials<kTokenLanes>(params, min(token, params.tokens - 1));
  const auto of_quad = [](float value, int index) {
    return __shfl_sync(kAllLanes, value, index, 8);
  };
  const float4 logits = quad.logits(sums, of_quad(sums.x, kSquaresQuad), params);

  float comb[kStreams][kStreams];
#pragma unroll
  for (int row = 0; row < kStreams; ++row) {
    comb[row][0] = of_quad(logits.x, 2 + row);
    comb[row][1] = of_quad(logits.y, 2 + row);
    comb[row][2] = of_quad(logits.z, 2 + row);
    comb[row][3] = of_quad(logits.w, 2 + row);
  }
  if (token >= params.tokens) return;
  const auto store = [](float* target, float4 values) {
    *reinterpret_cast<float4*>(target) = values;
  };
  if (kSinglePass && lane == 0) store(params.pre.at(token), gates(logits, 1, params.eps));
  if (lane == 1) store(params.post.at(token), gates(logits, 2, 0));
  if (lane != 0) return;
  sinkhorn(comb, params.sinkhorn_rounds, params.eps);
#pragma unroll
  for (int row = 0; row < kStreams; ++row) {
    store(params.comb.at(token, row), {comb[row][0], comb[row][1], comb[row][2], comb[row][3]});
  }
}

// Each warp works `pre` out for itself, while the streams are on their way.
KILN_DEVICE void mix_streams(Chunk (&row)[RowTeam::kChunks], const Params& params, i64 token) {
  const Quad quad(params, 0);
  join_kernel_chain();
  uint4 streams[kStreams][RowTeam::kChunks];
#pragma unroll
  for (int stream = 0; stream < kStreams; ++stream) {
#pragma unroll
    for (int i = 0; i < RowTeam::kChunks; ++i) {
      streams[stream][i] =
          stream_chunk_if(RowTeam::has(i), params.streams.at(token, stream) + RowTeam::column(i));
    }
  }
  float4 sums{};
  float squares = 0;
#pragma unroll
  for (int first = 0; first < kSlices; first += 32) {
    const int slice = first + lane_index();
    const float* partial =
        params.partials + (token * kSlices + min(slice, kSlices - 1)) * kPartialFloats;
    const float4 terms = *reinterpret_cast<const float4*>(partial);
    const float square = partial[kLogits];
    add_to(sums, slice < kSlices ? terms : float4{});
    squares += slice < kSlices ? square : 0;
  }
  sums = {warp_sum(sums.x), warp_sum(sums.y), warp_sum(sums.z), warp_sum(sums.w)};
  const float4 gate = gates(quad.logits(sums, warp_sum(squares), params), 1, params.eps);
  const float pre[] = {gate.x, gate.y, gate.z, gate.w};
#pragma unroll
  for (int stream = 0; stream < kStreams; ++stream) {
#pragma unroll
    for (int i = 0; i < RowTeam::kChunks; ++i) {
      add_scaled(row[i], pre[stream], unpack_chunk(streams[stream][i]));
    }
  }
}

KILN_DEVICE void load_mixed(Chunk (&row)[RowTeam::kChunks], const Params& params, i64 token) {
  join_kernel_chain();
#pragma unroll
  for (int i = 0; i < RowTeam::kChunks; ++i) {
    row[i] =
        unpack_chunk(load_chunk_if(RowTeam::has(i), params.out.at(token) + RowTeam::column(i)));
  }
}

// Usually there is nothing left.
KILN_DEVICE void normalize_rest(const Params& params) {
  const int block = blockIdx.x - params.coefficient_blocks;
  const int spacing = (gridDim.x - params.coefficient_blocks) / kSlices;
  const int first_column = block % kSlices * kSliceColumns;
  const int end = min(first_column + kSliceColumns, kHidden);
  join_kernel_chain();
#pragma unroll 1
  for (int step = params.first_steps_left[block] + threadIdx.x / 32 * spacing;
       step * kStepTokens < params.tokens; step += kThreads / 32 * spacing) {
    float factor;
    read_inverse_rms(factor, params, step);
    const int token = step * kStepTokens + lane_index() / 4;
#pragma unroll 1
    for (int column = first_column + lane_index() % 4 * kChunkElements;
         column < end && token < params.tokens; column += kPieceColumns) {
      uint4& chunk = *reinterpret_cast<uint4*>(params.out.at(token) + column);
      chunk = normalized(chunk, factor, load_chunk_if(true, params.norm_weight + column));
    }
  }
}

// Without a count of blocks, ptxas saves registers by waiting for each load in turn.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    mhc_finish(const __grid_constant__ Params params) {
  if (blockIdx.x < params.coefficient_blocks) return write_coefficients(params);
  if (kSinglePass && params.out_squares != nullptr) return normalize_rest(params);
  // From the back, where L2 still holds what the first kernel wrote.
  const int token = gridDim.x - 1 - blockIdx.x;
  if (token == params.tokens - 1) prefetch_norm_weight<kHidden>(params.norm_weight);
  Chunk row[RowTeam::kChunks] = {};
  if constexpr (kSinglePass) {
    load_mixed(row, params, token);
  } else {
    mix_streams(row, params, token);
  }
  RowTeam team;
  store_normalized(team, row, params.norm_weight, params.norm_eps, params.out.at(token));
  if (kCastsToFp8 && params.out_fp8.data != nullptr) {
#pragma unroll
    for (int i = 0; i < RowTeam::kChunks; ++i) {
      store_fp8(params, token, RowTeam::column(i), pack_chunk(row[i]));
    }
  }
}
