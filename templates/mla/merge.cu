// Merges the units whose keys were cut among several teams.
//
// There is a block for each record. A unit's teams deal its columns out evenly, so a block reads
// about one part's worth of data however many parts there are.
#include "common/threads.cuh"
#include "mla/fp8_output.cuh"
#include "mla/softmax.cuh"

constexpr int kChunkColumns = kInvariant ? 4 : 8;  // 16 bytes of a partial row
constexpr int kChunkQuads = kChunkColumns / 4;
constexpr int kRowChunks = kValueDim / kChunkColumns;
// Neighbouring lanes hold the chunks that share an FP8 scale.
constexpr int kGroupChunks = kOutGroupDim / kChunkColumns;

struct StoredChunk {
  uint4 words = {};
  RowSoftmax softmax;

  static KILN_DEVICE StoredChunk load(const Params& params, const MergeRecord& unit, int part,
                                      u32 chunk) {
    const int first =
        part == 0 ? unit.leading_partial : unit.pooled_partial + (part - 1) * unit.pooled_stride;
    char* row = partial_row(params, first + chunk / kRowChunks);
    return {reinterpret_cast<const uint4*>(row)[chunk % kRowChunks], softmax_of_partial(row, 0)};
  }

  // A column's sum is its value times this.
  KILN_DEVICE float factor() const { return kInvariant ? 1.0f : softmax.denominator; }

  KILN_DEVICE float value(int column) const {
    const u32 each[4] = {words.x, words.y, words.z, words.w};
    if constexpr (kInvariant) return __uint_as_float(each[column]);
    const float2 means = unpack(each[column / 2]);
    return column % 2 == 0 ? means.x : means.y;
  }
};

// Neighbouring columns of one row.
struct Chunk {
  float sums[kChunkColumns] = {};
  RowSoftmax softmax;

  KILN_DEVICE float factor() const { return 1.0f; }
  KILN_DEVICE float value(int column) const { return sums[column]; }

  // Batch invariance folds the parts one by one. Otherwise none waits for another.
  template <int kCount, typename Part>
  KILN_DEVICE void absorb(const Part* parts) {
    if constexpr (kInvariant) {
#pragma unroll
      for (int part = 0; part < kCount; ++part) fold_in(parts[part]);
    } else {
      float maximum = softmax.maximum;
#pragma unroll
      for (int part = 0; part < kCount; ++part)
        maximum = fmaxf(maximum, parts[part].softmax.maximum);
      raise_to(maximum);
#pragma unroll
      for (int part = 0; part < kCount; ++part) add(parts[part]);
    }
  }

  // Joins the chunks of the lanes that are multiples of `width` apart.
  KILN_DEVICE void absorb_lanes(int width) {
    const auto other = [](float own, int distance) {
      return __shfl_xor_sync(kAllLanes, own, distance);
    };
    float maximum = softmax.maximum;
#pragma unroll 1
    for (int distance = width; distance < 32; distance *= 2) {
      maximum = fmaxf(maximum, other(maximum, distance));
    }
    raise_to(maximum);
#pragma unroll 1
    for (int distance = width; distance < 32; distance *= 2) {
      softmax.denominator += other(softmax.denominator, distance);
#pragma unroll
      for (float& sum : sums) sum += other(sum, distance);
    }
  }

  // For the whole warp.
  KILN_DEVICE void store_if(bool wanted, const Params& params, const MergeRecord& unit, u32 chunk) {
    const float largest = kFp8Out ? largest_of_group() : 0.0f;
    if (!wanted) return;
    const u32 row = unit.first_row + chunk / kRowChunks;
    const u32 place = chunk % kRowChunks;
    const float sink_factor = add_sink(params, row, softmax);
    const float scale = output_scale(params, softmax, sink_factor);
    if constexpr (kFp8Out) {
      const u32 exponent = out_exponent(largest, scale);
      u32* target = reinterpret_cast<u32*>(query_row(params.out, row)) + place * kChunkQuads;
#pragma unroll
      for (int i = 0; i < kChunkQuads; ++i) {
        target[i] = cast_four(quad(i), out_factor(exponent, scale));
      }
      if (place % kGroupChunks == 0) {
        query_row(params.out_scales, row)[place / kGroupChunks] = exponent;
      }
    } else {
      uint2* target = reinterpret_cast<uint2*>(query_row(params.out, row)) + place * kChunkQuads;
#pragma unroll
      for (int i = 0; i < kChunkQuads; ++i) {
        const float4 sum = quad(i);
        target[i] = {pack(sum.x * scale, sum.y * scale), pack(sum.z * scale, sum.w * scale)};
      }
    }
    if (place == 0) store_lse(params, row, softmax);
  }

 private:
  template <typename Part>
  KILN_DEVICE void fold_in(const Part& later) {
    const Fold fold(softmax, later.softmax);
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) sums[i] = fold(sums[i], later.value(i));
    softmax = fold.joined;
  }

  KILN_DEVICE void raise_to(float maximum) {
    const float weight = fast_exp2(softmax.maximum - maximum);
    softmax = {maximum, softmax.denominator * weight};
#pragma unroll
    for (float& sum : sums) sum *= weight;
  }

  // Its maximum must not be above this chunk's.
  template <typename Part>
  KILN_DEVICE void add(const Part& part) {
    const float weight = fast_exp2(part.softmax.maximum - softmax.maximum);
    softmax.denominator += part.softmax.denominator * weight;
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) sums[i] += part.value(i) * (weight * part.factor());
  }

  KILN_DEVICE float4 quad(int i) const {
    return {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
  }

  KILN_DEVICE float largest_of_group() const {
    float largest = fmaxf(largest_magnitude(quad(0)), largest_magnitude(quad(kChunkQuads - 1)));
#pragma unroll
    for (int distance = 1; distance < kGroupChunks; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    }
    return largest;
  }
};

static_assert(kInvariant || kThreads * sizeof(Chunk) <= kSharedBytes);

// Takes every `part_stride`th part of kChunks chunks, which lie a block's threads apart. kParts
// parts of each are in flight.
template <int kChunks, int kParts>
KILN_DEVICE void absorb_parts(Chunk* merged, const Params& params, const MergeRecord& unit,
                              int chunk, int end, int first_part, int part_stride) {
#pragma unroll 1
  for (int part = first_part; part < unit.parts && chunk < end; part += kParts * part_stride) {
    // NVRTC 13.0 skips the member initialisers in all but the first row of a 2-D array.
    StoredChunk loaded[kChunks * kParts];
#pragma unroll
    for (int i = 0; i < kChunks * kParts; ++i) {
      const int own = chunk + i % kChunks * kThreads;
      const int each = part + i / kChunks * part_stride;
      if (each < unit.parts && own < end) {
        loaded[i % kChunks * kParts + i / kChunks] = StoredChunk::load(params, unit, each, own);
      }
    }
#pragma unroll
    for (int i = 0; i < kChunks; ++i) merged[i].absorb<kParts>(loaded + i * kParts);
  }
}

KILN_DEVICE void merge_few_parts(const Params& params, const MergeRecord& unit, int begin,
                                 int end) {
  constexpr int kChunks = kInvariant ? 4 : 2;
#pragma unroll 1
  for (int first = begin; first < end; first += kChunks * kThreads) {
    Chunk merged[kChunks];
    absorb_parts<kChunks, 3>(merged, params, unit, first + threadIdx.x, end, 0, 1);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const int chunk = first + threadIdx.x + i * kThreads;
      merged[i].store_if(chunk < end, params, unit, chunk);
    }
  }
}

// For the first of kGroups equal groups of the block's threads. `handed` has each thread's chunk.
template <int kGroups>
KILN_DEVICE void absorb_handed(Chunk& merged, const Chunk* handed) {
  Chunk others[kGroups - 1];
#pragma unroll
  for (int i = 1; i < kGroups; ++i) others[i - 1] = handed[threadIdx.x + i * kThreads / kGroups];
  merged.absorb<kGroups - 1>(others);
}

// Threads that are `width` apart split a chunk's parts, so that neighbours still read whole lines.
KILN_DEVICE void merge_many_parts(const Params& params, const MergeRecord& unit, int begin, int end,
                                  int width_log2) {
  const int width = 1 << width_log2;
  const int chunk = begin + (threadIdx.x & (width - 1));
  const int first_part = threadIdx.x >> width_log2;
  const int splits = kThreads >> width_log2;
  Chunk merged;
  if (unit.parts <= 4 * splits) {
    absorb_parts<1, 4>(&merged, params, unit, chunk, end, first_part, splits);
  } else {
    absorb_parts<1, kInvariant ? 12 : 8>(&merged, params, unit, chunk, end, first_part, splits);
  }
  if (!kInvariant && splits > 1) {
    Chunk* handed = reinterpret_cast<Chunk*>(dynamic_shared);
    if (width < 32) merged.absorb_lanes(width);
    handed[threadIdx.x] = merged;
    __syncthreads();
    const int distance = max(width, 32);
    if (threadIdx.x >= distance) return;
    if (distance == 32) {
      absorb_handed<8>(merged, handed);
    } else if (distance == 64) {
      absorb_handed<4>(merged, handed);
    } else {
      absorb_handed<2>(merged, handed);
    }
  }
  merged.store_if(threadIdx.x < width && chunk < end, params, unit, chunk);
}

// The attention kernel publishes it before it lets this one start.
KILN_DEVICE MergeRecord own_record(const Params& params) {
  const int4* halves = reinterpret_cast<const int4*>(params.records + blockIdx.x);
  const int4 low = __ldcg(halves);
  const int4 high = __ldcg(halves + 1);
  return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
}

// Three blocks an SM limit the registers, so that one fits beside the portable kernel and can wait
// there with its record read.
extern "C" __global__ void __launch_bounds__(kThreads, kInvariant ? 2 : 3)
    mla_merge(const __grid_constant__ Params params) {
  const MergeRecord unit = own_record(params);
  if (unit.parts == 0) {
    // One block must wait, or this kernel could end before the attention kernel does.
    if (blockIdx.x == 0) wait_for_previous_kernel();
    return;
  }
  prefetch_sinks(params);
  const int chunks = unit.rows * kRowChunks;
  const int share = kGroupChunks * ceil_div<u32>(chunks / kGroupChunks, unit.teams);
  const int begin = unit.rank * share;
  const int end = min(begin + share, chunks);

  join_kernel_chain();
  if (share > kThreads) {
    merge_few_parts(params, unit, begin, end);
  } else {
    // Batch invariance sets the order of the folds, so one thread takes all of a chunk's.
    const int least_width = kInvariant ? kThreads : max(share, kGroupChunks);
    merge_many_parts(params, unit, begin, end, 32 - __clz(least_width - 1));
  }
}
