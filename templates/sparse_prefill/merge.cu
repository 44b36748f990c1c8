// The second phase: averages a query head's partial rows, in the order of its token's list. A
// thread takes one chunk of each. Memory bounds it.
#include "attention/request.cuh"
#include "attention/softmax.cuh"
#include "common/chunk.cuh"
#include "common/threads.cuh"
#include "sparse_prefill/params.h"

using namespace kiln::sparse_prefill;

constexpr int kHeads = kKvHeads * kGroup;
using Share = RowShare<kHeadDim, kHeadDim / kChunkElements>;

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    sparse_prefill_merge(const __grid_constant__ Params params) {
  join_kernel_chain();
  const int token = Share::row(blockIdx.x) / kHeads;
  const int head = Share::row(blockIdx.x) % kHeads;
  const Batch& batch = params.batch;
  if (token >= batch.tokens || token < batch.q_starts[0] ||
      token >= batch.q_starts[batch.requests]) {
    return;
  }
  const i64 first = i64{token} * kTopK * kHeads + head;
  const PartialSoftmax* softmaxes = params.softmaxes + first;
  const Element* partials = params.partials + first * kHeadDim + Share::column(0);

  float maximum = kNoMaximum;
  float denominator = 0;
  Chunk sums{};
#pragma unroll 1
  for (int place = 0; place < kTopK; place += kPartsInFlight) {
    PartialSoftmax parts[kPartsInFlight];
    uint4 chunks[kPartsInFlight];
#pragma unroll
    for (int i = 0; i < kPartsInFlight; ++i) {
      const bool exists = kTopK % kPartsInFlight == 0 || place + i < kTopK;
      parts[i] = exists ? softmaxes[(place + i) * kHeads] : PartialSoftmax{};
      // Read before it is known to hold anything, which saves a round trip.
      const auto* chunk =
          reinterpret_cast<const uint4*>(partials + (place + i) * kHeads * kHeadDim);
      chunks[i] = exists ? __ldcs(chunk) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kPartsInFlight; ++i) {
      const bool empty = parts[i].denominator == 0;
      const float own_maximum = empty ? kNoMaximum : parts[i].maximum;
      const float larger = fmaxf(maximum, own_maximum);
      const float kept = fast_exp2(maximum - larger);
      const float added = __fmul_rn(parts[i].denominator, fast_exp2(own_maximum - larger));
      maximum = larger;
      denominator = fmaf(denominator, kept, added);
      const Chunk chunk = unpack_chunk(empty ? uint4{} : chunks[i]);
#pragma unroll
      for (int j = 0; j < kChunkElements; ++j) {
        sums.values[j] = fmaf(sums.values[j], kept, __fmul_rn(chunk.values[j], added));
      }
    }
  }

  if (Share::leads() && params.lse.data != nullptr) {
    *reinterpret_cast<float*>(token_address(params.lse, token, head)) =
        log_sum_exp(maximum, denominator);
  }
  // A chunk holds the same pair of each of four neighbouring eighths.
  const int chunk = Share::column(0) / kChunkElements;
  u32* pairs =
      reinterpret_cast<u32*>(token_address(params.out, token, head)) + chunk / 4 * 16 + chunk % 4;
  const float factor = normalizer(denominator);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs[4 * i] = pack(sums.values[2 * i] * factor, sums.values[2 * i + 1] * factor);
  }
}
