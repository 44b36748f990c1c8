// Writes keys and values into their cache slots, and rotates queries in place. A row is one head of
// one token, or one group of values that share a scale. It stays within a warp, which finds its
// largest value by shuffles and reads all of it before writing any.
#include "append/params.h"
#include "append/quantize.cuh"
#include "append/rope.cuh"
#include "common/memory.cuh"
#include "common/threads.cuh"

using namespace kiln::append;

// Of a row of zeros: readers need a positive scale.
constexpr float kLeastScale = 0x1p-126f;

KILN_DEVICE Element* row_at(const TokenRows& rows, u32 token, u32 head) {
  return rows.data + token * rows.token_stride + head * rows.head_stride;
}

template <typename T>
KILN_DEVICE T* row_at(const CacheArray& array, u64 slot, u32 head) {
  const i64 page = slot / kPageSize;
  const i64 offset = slot % kPageSize;
  return static_cast<T*>(array.data) + page * array.page_stride + offset * array.slot_stride +
         head * array.head_stride;
}

// Chunks past the row's end are 0.
template <typename Share, bool kRotate>
KILN_DEVICE void load_row(Chunk* chunks, const Element* row, const Params& params, u32 token) {
#pragma unroll
  for (int i = 0; i < Share::kChunks; ++i) {
    const auto* source = reinterpret_cast<const uint4*>(row + Share::column(i));
    chunks[i] = unpack_chunk(Share::has(i) ? *source : uint4{});
  }
  if constexpr (kRotate) {
    const int position = position_of(params.positions, params.cos_sin, token);
#pragma unroll
    for (int i = 0; i < Share::kChunks; ++i) {
      if (Share::column(i) >= kRopeDim) continue;
      chunks[i] = rotate(chunks[i], row, Share::column(i), params.cos_sin, position);
    }
  }
  // A query's chunk is overwritten only after its partner's lane has read it. This also keeps the
  // loads from sinking below the test of the slot, where they would wait for the slot's own load.
  __syncwarp();
}

template <typename Share>
KILN_DEVICE void store_row(Element* row, const Chunk* chunks) {
#pragma unroll
  for (int i = 0; i < Share::kChunks; ++i) {
    store_chunk_if(Share::has(i), row + Share::column(i), pack_chunk(chunks[i]));
  }
}

template <typename Share, int kFormat>
KILN_DEVICE void store_quantized_row(unsigned char* row, const Chunk* chunks, float scale) {
  const Divider divide(scale);
#pragma unroll
  for (int i = 0; i < Share::kChunks; ++i) {
    if (!Share::has(i)) continue;
    const auto pair = [&](int first) {
      return quantize_pair<kFormat, kSoftwareFp8>(divide(chunks[i].values[first]),
                                                  divide(chunks[i].values[first + 1]));
    };
    *reinterpret_cast<uint2*>(row + Share::column(i)) = {pair(0) | pair(2) << 16,
                                                         pair(4) | pair(6) << 16};
  }
}

template <int kChunks, int kLanes>
KILN_DEVICE float largest_magnitude(const Chunk* chunks) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
#pragma unroll
    for (const float value : chunks[i].values) largest = fmaxf(largest, fabsf(value));
  }
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  return largest;
}

template <int kHeads, int kWidth, int kLanes, int kFormat, bool kRotate>
KILN_DEVICE void append_rows(const Params& params, const Transfer& transfer, u32 block) {
  using Share = RowShare<kWidth, kLanes>;
  const u32 token = Share::row(block) / kHeads;
  const u32 head = Share::row(block) % kHeads;
  if (token >= params.tokens) return;

  const u64 slot = index_of(params.slots, token);
  float scale = transfer.host_scale;
  if constexpr (kFormat != kElementFormat && !kComputeScales) {
    if (transfer.scales.data != nullptr) scale = *row_at<float>(transfer.scales, 0, head);
  }
  Chunk chunks[Share::kChunks];
  load_row<Share, kRotate>(chunks, row_at(transfer.source, token, head), params, token);
  if constexpr (kFormat != kElementFormat && kComputeScales) {
    const float largest = largest_magnitude<Share::kChunks, kLanes>(chunks);
    scale = kExponentScales ? __uint_as_float(e4m3_scale_exponent(largest) << 23)
                            : fmaxf(largest / kLargestFp8<kFormat>, kLeastScale);
  }
  // As unsigned, a negative slot is too large as well.
  if (slot >= static_cast<u64>(params.slot_count)) return;

  if constexpr (kFormat == kElementFormat) {
    store_row<Share>(row_at<Element>(transfer.cache, slot, head), chunks);
  } else {
    if (kExponentScales && Share::leads()) {
      *row_at<unsigned char>(transfer.scales, slot, head) = __float_as_uint(scale) >> 23;
    } else if (kComputeScales && Share::leads()) {
      *row_at<float>(transfer.scales, slot, head) = scale;
    }
    store_quantized_row<Share, kFormat>(row_at<unsigned char>(transfer.cache, slot, head), chunks,
                                        scale);
  }
}

// A template, so that it is not instantiated without a rotation.
template <int kWidth>
KILN_DEVICE void rotate_queries(const Params& params, u32 block) {
  if constexpr (kWidth > 0) {
    using Share = RowShare<kWidth, kQueryLanes>;
    const u32 token = Share::row(block) / params.q_heads;
    if (token >= params.tokens) return;
    Element* row = row_at(params.queries, token, Share::row(block) % params.q_heads);
    Chunk chunks[Share::kChunks];
    load_row<Share, true>(chunks, row, params, token);
    store_row<Share>(row, chunks);
  }
}

// Lanes without a row leave early, which a warp's shuffles and barriers allow.
extern "C" __global__ void __launch_bounds__(kThreads)
    append_to_cache(const __grid_constant__ Params params) {
  join_kernel_chain();
  if (blockIdx.x < params.first_value_block) {
    append_rows<kKeyRows, kKeyWidth, kKeyLanes, kKeyFormat, (kRopeDim > 0)>(params, params.keys,
                                                                            blockIdx.x);
  } else if (blockIdx.x < params.first_query_block) {
    append_rows<kValueRows, kValueWidth, kValueLanes, kValueFormat, false>(
        params, params.values, blockIdx.x - params.first_value_block);
  } else {
    rotate_queries<kRopeDim>(params, blockIdx.x - params.first_query_block);
  }
}
