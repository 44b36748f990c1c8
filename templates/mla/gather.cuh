// Fills a tile in shared memory row by row, with cp.async. Eight neighbouring lanes share a row.
//
// A tile is swizzled panels of kKeys x 64 elements: the latent part's seven or eight, then the rope
// part. FP8 bytes land where their elements will lie, and the lane that copied them widens them.
#pragma once

#include "common/fp8.cuh"
#include "mla/schedule.cuh"

constexpr int kRopePanel = kLatentDim / 64;
constexpr int kPanelBytes = kKeys * 128;
constexpr int kTileBytes = (kRopePanel + 1) * kPanelBytes;
constexpr int kRowLanes = 8;
// A row's lanes take 128 FP8 values at a time, and half of them the last 64 of 448.
constexpr int kScaleGroups = ceil_div(kLatentDim, kScaleGroupDim);
// Then the scales are E8M0, one for each panel.
constexpr bool kExponentScales = kGroupScales && kRopeIsValue;
constexpr bool kFp8 = kKvFormat != kElementFormat;

constexpr bool kKeysReadOnce = !kSparse && kHeads <= kRows;
// TMA loads whole steps of a dense 16-bit cache, if its pages hold boxes of kBoxKeys keys. All else
// is gathered: so is a request's ragged end, which must become zeros.
constexpr bool kUsesTma = kBoxKeys > 0;

// A thread's place in a pass over a tile.
struct RowLane {
  int row;
  int lane;  // among the row's
};

KILN_DEVICE bool is_extra(int key) { return kExtraKeys > 0 && key < kExtraKeys; }

// A key's page, or in sparse attention its slot.
KILN_DEVICE int entry_of_key(const Params& params, const Segment& segment, int key) {
  const Batch& batch = params.batch;
  if (is_extra(key)) {
    return key < kExtraTopK ? params.extra.indices[segment.request * params.extra.row_words + key]
                            : -1;
  }
  if (key >= segment.kv_len) return -1;
  const int word = kSparse ? key - kExtraKeys : u32(key) / kPageKeys * batch.table_entry_words;
  return batch.table[segment.request * batch.table_row_words + word];
}

// `first_key` is that of the entry's step.
KILN_DEVICE bool in_cache(const Params& params, int entry, int first_key) {
  return u32(entry) < (is_extra(first_key) ? params.extra.slots : params.batch.entry_limit);
}

template <int kPanels, bool kReadOnce = false>
KILN_DEVICE void copy_panels(u32 first_panel, RowLane at, const char* source, bool valid) {
  // Opaque, or the compiler works out each panel's address anew instead of adding a constant.
  const char* own = source + at.lane * 16;
  asm("" : "+l"(own));
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    copy_chunk_async<kReadOnce>(first_panel + swizzled(at.row, at.lane) + panel * kPanelBytes,
                                own + panel * 128, valid);
  }
}

// A lane's 16 bytes of a scale group become two chunks, this one and its neighbour. Lanes 4 to 7
// are a panel further on and take the odd chunk, which keeps them off the banks of lanes 0 to 3.
KILN_DEVICE u32 landing_chunk(u32 tile, RowLane at) {
  const int panel = at.lane / 4;
  return tile + panel * kPanelBytes + swizzled(at.row, at.lane % 4 * 2 + panel);
}

KILN_DEVICE u32 neighbour_chunk(u32 chunk) { return chunk ^ 16; }

KILN_DEVICE bool has_part_of(int group, RowLane at) {
  return (group + 1) * kScaleGroupDim <= kLatentDim || at.lane < kRowLanes / 2;
}

template <int kPageSlots>
KILN_DEVICE void copy_row(const Cache& cache, u32 tile, RowLane at, int entry, u32 first_key,
                          bool valid) {
  const auto source = [&](const RowTensor& tensor) {
    return kSparse ? row_at(tensor, u32(entry) / kPageSlots, u32(entry) % kPageSlots)
                   : row_at(tensor, entry, (first_key + at.row) % kPageSlots);
  };
  if constexpr (kFp8) {
    const u32 landing = landing_chunk(tile, at);
    const char* latent = source(cache.latent) + at.lane * 16;
#pragma unroll
    for (int group = 0; group < kScaleGroups; ++group) {
      if (!has_part_of(group, at)) continue;
      copy_chunk_async(landing + 2 * group * kPanelBytes, latent + group * kScaleGroupDim, valid);
    }
    if constexpr (kExponentScales) {
      copy_two_words_async(neighbour_chunk(landing), source(cache.group_scales), valid);
    } else if constexpr (kGroupScales) {
      copy_chunk_async(neighbour_chunk(landing), source(cache.group_scales), valid);
    } else if (at.lane < kRopeDim / 16) {
      copy_chunk_async(landing + kRopePanel * kPanelBytes, source(cache.rope) + at.lane * 16,
                       valid);
    }
  } else {
    copy_panels<kRopePanel, kKeysReadOnce>(tile, at, source(cache.latent), valid);
  }
  if constexpr (!kFp8 || kGroupScales) {
    copy_panels<1, kKeysReadOnce>(tile + kRopePanel * kPanelBytes, at, source(cache.rope), valid);
  }
}

// A key outside the cache becomes zeros: an unused slot may hold NaN, which no mask removes from V.
KILN_DEVICE void copy_key(const Params& params, u32 tile, RowLane at, int entry, u32 first_key) {
  const bool valid = in_cache(params, entry, first_key);
  if (is_extra(first_key)) {
    copy_row<kExtraPageKeys>(params.extra.cache, tile, at, entry, first_key, valid);
  } else {
    copy_row<kPageKeys>(params.cache, tile, at, entry, first_key, valid);
  }
}

KILN_DEVICE float load_shared_float(u32 address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

// `scales` is where the row's have landed.
KILN_DEVICE float scale_of_group(u32 scales, int group, RowLane at) {
  if constexpr (kExponentScales) {
    u32 exponent;
    asm volatile("ld.shared.u8 %0, [%1];"
                 : "=r"(exponent)
                 : "r"(scales + 2 * group + at.lane / 4)
                 : "memory");
    return __uint_as_float(exponent << 23);
  }
  return kGroupScales ? load_shared_float(scales + 4 * group) : 1.0f;
}

// Multiplies by a float32 scale, rounding only the product.
KILN_DEVICE u32 scale_pair(u32 pair, float scale) {
  if constexpr (!kGroupScales) {
    return pair;
  } else if constexpr (kIsBf16 && kExponentScales) {
    return multiply_pairs(pair, pack(scale, scale));
  } else if constexpr (kIsBf16) {
    // Two bf16 terms carry the scale, at two instructions a pair where float32 would take five.
    const u32 high = pack(scale, scale);
    const float rest = scale - unpack(high).x;
    u32 product;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;"
        : "=r"(product)
        : "r"(pair), "r"(high), "r"(multiply_pairs(pair, pack(rest, rest))));
    return product;
  } else {
    const float2 values = unpack(pair);
    return pack(values.x * scale, values.y * scale);
  }
}

KILN_DEVICE uint4 widen_and_scale(u32 low, u32 high, float scale) {
  const uint4 pairs = widen_eight<kE4m3>(low, high);
  return {scale_pair(pairs.x, scale), scale_pair(pairs.y, scale), scale_pair(pairs.z, scale),
          scale_pair(pairs.w, scale)};
}

KILN_DEVICE void widen_chunk(u32 landing, u32 neighbour, bool odd, float scale) {
  const uint4 bytes = load_shared(landing);
  store_shared(landing, widen_and_scale(odd ? bytes.z : bytes.x, odd ? bytes.w : bytes.y, scale));
  store_shared(neighbour, widen_and_scale(odd ? bytes.x : bytes.z, odd ? bytes.y : bytes.w, scale));
}

// Once this lane's copies of copy_key have landed.
KILN_DEVICE void widen_key(u32 tile, RowLane at) {
  const u32 landing = landing_chunk(tile, at);
  const u32 neighbour = neighbour_chunk(landing);
  // Group 0 goes last, since it overwrites the scales.
#pragma unroll
  for (int group = kScaleGroups - 1; group >= 0; --group) {
    if (!has_part_of(group, at)) continue;
    const float scale = scale_of_group(neighbour, group, at);
    widen_chunk(landing + 2 * group * kPanelBytes, neighbour + 2 * group * kPanelBytes,
                at.lane >= 4, scale);
  }
  if (!kGroupScales && at.lane < kRopeDim / 16) {
    widen_chunk(landing + kRopePanel * kPanelBytes, neighbour + kRopePanel * kPanelBytes, false,
                1.0f);
  }
}
