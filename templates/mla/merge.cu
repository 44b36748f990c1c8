// Merges the units whose keys were cut among several teams.
//
// There is a block for each record. A unit's teams deal its columns out evenly, so a block reads
// about one part's worth of data however many parts there are.
#include "common/threads.cuh"
#include "mla/fp8_output.cuh"
#include "mla/softmax.cuh"

constexpr int kQuadsPerRow = kValueDim / 4;
// Quads that stay in one warp: those of a sector of partial sums, or all that share an FP8 scale.
constexpr int kRunQuads = kFp8Out ? kOutGroupDim / 4 : 2;
constexpr int kMostLanesLog2 = kFp8Out ? 2 : 5;

// Four neighbouring columns of one row.
struct Quad {
  float4 sum = {0.0f, 0.0f, 0.0f, 0.0f};
  RowSoftmax softmax;

  static KILN_DEVICE Quad load(const Params& params, const MergeRecord& unit, int part, u32 quad) {
    const int first =
        part == 0 ? unit.leading_partial : unit.pooled_partial + (part - 1) * unit.pooled_stride;
    const float* row = partial_row(params, first + quad / kQuadsPerRow);
    return {reinterpret_cast<const float4*>(row)[quad % kQuadsPerRow],
            *reinterpret_cast<const RowSoftmax*>(row + kValueDim)};
  }

  KILN_DEVICE void absorb(const Quad& later) {
    const Fold fold(softmax, later.softmax);
    sum = {fold(sum.x, later.sum.x), fold(sum.y, later.sum.y), fold(sum.z, later.sum.z),
           fold(sum.w, later.sum.w)};
    softmax = fold.joined;
  }

  KILN_DEVICE Quad from_lane(int distance) const {
    const auto other = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
    return {{other(sum.x), other(sum.y), other(sum.z), other(sum.w)},
            {other(softmax.maximum), other(softmax.denominator)}};
  }

  KILN_DEVICE void store(const Params& params, const MergeRecord& unit, u32 quad) {
    const u32 row = unit.first_row + quad / kQuadsPerRow;
    const float sink_factor = add_sink(params, row, softmax);
    const float scale = output_scale(params, softmax, sink_factor);
    reinterpret_cast<uint2*>(query_row(params.out, row))[quad % kQuadsPerRow] = {
        pack(sum.x * scale, sum.y * scale), pack(sum.z * scale, sum.w * scale)};
    if (quad % kQuadsPerRow == 0) store_lse(params, row, softmax);
  }

  // For the whole warp, in which neighbouring quads are `lanes` apart.
  KILN_DEVICE float largest_of_group(int lanes) const {
    float largest = largest_magnitude(sum);
#pragma unroll
    for (int distance = 1; distance < kRunQuads; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance * lanes));
    }
    return largest;
  }

  KILN_DEVICE void store_fp8(const Params& params, const MergeRecord& unit, u32 quad,
                             float largest) {
    const u32 row = unit.first_row + quad / kQuadsPerRow;
    const float sink_factor = add_sink(params, row, softmax);
    const float scale = output_scale(params, softmax, sink_factor);
    const u32 exponent = out_exponent(largest, scale);
    reinterpret_cast<u32*>(query_row(params.out, row))[quad % kQuadsPerRow] =
        cast_four(sum, out_factor(exponent, scale));
    if (quad % kRunQuads == 0) {
      query_row(params.out_scales, row)[quad % kQuadsPerRow / kRunQuads] = exponent;
    }
    if (quad % kQuadsPerRow == 0) store_lse(params, row, softmax);
  }
};

// A thread has kParts parts of each of kQuads quads in flight. 2^lanes_log2 lanes split a quad's
// parts.
template <int kQuads, int kParts>
KILN_DEVICE void merge(const Params& params, const MergeRecord& unit, int begin, int end,
                       int lanes_log2) {
  const int lanes = 1 << lanes_log2;
  const int first_part = threadIdx.x & (lanes - 1);
  const int stride = kThreads >> lanes_log2;
#pragma unroll 1
  for (int first = begin; first < end; first += kQuads * stride) {
    const int own = first + (threadIdx.x >> lanes_log2);
    Quad merged[kQuads];
#pragma unroll 1
    for (int part = first_part; part < unit.parts && own < end; part += kParts * lanes) {
      Quad loaded[kQuads * kParts];
#pragma unroll
      for (int i = 0; i < kQuads * kParts; ++i) {
        const int each = part + i / kQuads * lanes;
        const int quad = own + i % kQuads * stride;
        if (each < unit.parts && quad < end) loaded[i] = Quad::load(params, unit, each, quad);
      }
#pragma unroll
      for (int i = 0; i < kQuads * kParts; ++i) merged[i % kQuads].absorb(loaded[i]);
    }
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      for (int distance = 1; distance < lanes; distance *= 2) {
        merged[i].absorb(merged[i].from_lane(distance));
      }
      const int quad = own + i * stride;
      if constexpr (kFp8Out) {
        const float largest = merged[i].largest_of_group(lanes);
        if (first_part == 0 && quad < end) merged[i].store_fp8(params, unit, quad, largest);
      } else {
        if (first_part == 0 && quad < end) merged[i].store(params, unit, quad);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    mla_merge(const __grid_constant__ Params params) {
  join_kernel_chain();
  prefetch_sinks(params);
  const MergeRecord unit = params.records[blockIdx.x];
  if (unit.parts == 0) return;

  const int quads = unit.rows * kQuadsPerRow;
  const int share = kRunQuads * ceil_div<u32>(quads / kRunQuads, unit.teams);
  const int begin = unit.rank * share;
  const int end = min(begin + share, quads);
  if (share > kThreads) {
    merge<4, 3>(params, unit, begin, end, 0);
    return;
  }
  // Threads that would idle split a quad's parts among them, unless the order of the folds is set.
  int lanes_log2 = 0;
  while (!kInOrder && lanes_log2 < kMostLanesLog2 && share << (lanes_log2 + 1) <= kThreads)
    ++lanes_log2;
  merge<1, 12>(params, unit, begin, end, lanes_log2);
}
