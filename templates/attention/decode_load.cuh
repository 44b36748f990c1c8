// The decode kernel's stages, and the loader that runs kStages steps ahead of the arithmetic.
#pragma once

#include "attention/decode_schedule.cuh"
#include "common/memory.cuh"

using KRows = PaddedRows<kHeadDim * kKvBytes>;
using VRows = PaddedRows<kValueDim * kKvBytes>;
// Zeros extend a query to its key's padded length.
using QRows = PaddedRows<kHeadDim * kQBytes, KRows::kChunks * kQBytes / kKvBytes>;

// A warp's part of a stage.
struct WarpStage {
  static constexpr int kV = kWarpKeys * KRows::kPitch;
  static constexpr int kNotes = kV + kWarpKeys * VRows::kPitch;
  static constexpr int kLoadedBytes = kNotes + (kTokenScales || kSparse ? 256 : 0);
  // Once consumed, it holds 8 partial rows. Their pitch keeps a warp's stores on different banks.
  static constexpr int kPartialPitch = kValueDim + 4;
  static constexpr int kPartialBytes = ceil_div(8 * kPartialRowFloats * 4, 128) * 128;
  static constexpr int kBytes = kLoadedBytes > kPartialBytes ? kLoadedBytes : kPartialBytes;

  struct Notes {
    float k_scales[kWarpKeys];
    float v_scales[kWarpKeys];
    int keys[kWarpKeys];  // block-sparse: each row's key, or kNoKey
  };

  unsigned char* bytes;

  KILN_DEVICE u32 k() const { return shared_address(bytes); }
  KILN_DEVICE u32 v() const { return shared_address(bytes) + kV; }
  KILN_DEVICE Notes& notes() const { return *reinterpret_cast<Notes*>(bytes + kNotes); }
  KILN_DEVICE float* partial_row(int row) const {
    return reinterpret_cast<float*>(bytes) + row * kPartialPitch;
  }
};

// A unit's queries travel with its first step. Fetched any later, they would queue behind the keys.
constexpr int kQueriesOffset = kWarps * WarpStage::kBytes;
constexpr int kQueriesBytes = kBlockHeads * kRows * QRows::kPitch;
constexpr int kStageBytes = kQueriesOffset + kQueriesBytes;
// The widest heads leave no registers for queries, which are then kept behind the stages.
constexpr bool kQueriesInRegisters = kHeadDim <= 256;
constexpr int kScratchOffset = kStages * kStageBytes + (kQueriesInRegisters ? 0 : kQueriesBytes);
constexpr int kNoKey = 0x7fffffff;

KILN_DEVICE WarpStage warp_stage(int stage, int warp) {
  return {dynamic_shared + stage * kStageBytes + warp * WarpStage::kBytes};
}

KILN_DEVICE unsigned char* stage_queries(int stage) {
  return dynamic_shared + stage * kStageBytes + kQueriesOffset;
}

KILN_DEVICE unsigned char* kept_queries() { return dynamic_shared + kStages * kStageBytes; }

struct Loader {
  // Then a warp's keys lie in one page, and one lookup serves 32 steps: a step for each lane.
  // Otherwise each step has its own, a key for each lane.
  static constexpr bool kOnePagePerStep = kPageSize % kWarpKeys == 0 && !kSparse;

  const DecodeParams& params;
  const int warp;
  Cursor cursor;
  int steps_left;
  bool opens_unit = true;
  int lane_page;
  int lane_key;
  int next_lane;

  KILN_DEVICE Loader(const DecodeParams& params, int warp, const Share& share)
      : params(params), warp(warp), cursor(share.start), steps_left(share.steps) {
    look_up_pages();
  }

  KILN_DEVICE void load_step(int stage) {
    if (steps_left > 0) {
      if (opens_unit) copy_queries(stage);
      const Cursor at = cursor;
      const int page = kOnePagePerStep ? __shfl_sync(kAllLanes, lane_page, next_lane++) : lane_page;
      const int key = kOnePagePerStep ? at.first_key() + key_offset_of_warp(warp) : lane_key;
      // The next lookup goes out ahead of these copies, or it would return only after them.
      if (--steps_left > 0) {
        cursor.advance(params);
        opens_unit = cursor.step == 0;
        if (!kOnePagePerStep || opens_unit || next_lane == 32) look_up_pages();
      }
      copy_keys(at, page, key, warp_stage(stage, warp));
    }
    commit_copies();
  }

 private:
  KILN_DEVICE void look_up_pages() {
    const Request& request = cursor.request;
    int keys_end = request.kv_len;
    lane_key = key_offset_of_warp(warp) + (kOnePagePerStep
                                               ? cursor.first_key(lane_index())
                                               : cursor.first_key() + lane_index() % kWarpKeys);
    if constexpr (kSparse) {
      lane_key = selected_key(lane_key);
    } else if constexpr (kLocal && !kOnePagePerStep) {
      // Pages behind a window may have been replaced.
      if (lane_key < first_visible_key(request.position(0))) keys_end = 0;
    }
    if (kMaskCode && lane_keys_are_hidden()) keys_end = 0;
    lane_page = page_of_key(params.batch, request.source, lane_key, keys_end);
    next_lane = 0;
  }

  // The schedule skips what is empty for all heads, and only one hole. The rest is still not read.
  KILN_DEVICE bool lane_keys_are_hidden() const {
    QueryBlock queries = QueryBlock::of(cursor.request_index, cursor.request);
    queries.first.head = (cursor.unit().first_kv_head + head_of_warp(warp)) * kGroup;
    queries.heads = kGroup;
    const int end = min(lane_key + (kOnePagePerStep ? kWarpKeys : 1), cursor.request.kv_len);
    return queries.coverage(params.scoring, lane_key, end) == kEmpty;
  }

  KILN_DEVICE int selected_key(u32 index) const {
    constexpr int kBlockKeys = kSparse ? kSparseBlock : 1;
    if (index / kBlockKeys >= params.selected_count) return kNoKey;
    const Unit unit = cursor.unit();
    const u32 block = reinterpret_cast<const int*>(
        token_address(params.selected_blocks, unit.place(0, 0).token,
                      unit.first_kv_head + head_of_warp(warp)))[index / kBlockKeys];
    if (block >= ceil_div<u32>(cursor.request.kv_len, kBlockKeys)) return kNoKey;
    return block * kBlockKeys + index % kBlockKeys;
  }

  KILN_DEVICE void copy_queries(int stage) const {
    const Unit unit = cursor.unit();
#pragma unroll 1
    for (int i = threadIdx.x; i < kBlockHeads * kRows * QRows::kChunks; i += kThreads) {
      const int chunk = i % QRows::kChunks;
      const int row = i / QRows::kChunks;
      const RowPlace place = unit.place(row / kRows, row % kRows);
      copy_chunk_async(shared_address(stage_queries(stage)) + QRows::offset(row, chunk),
                       token_address(params.inputs.q, place.token, place.head) + 16 * chunk,
                       row % kRows < unit.rows && chunk < QRows::kFilledChunks);
    }
  }

  // `page` and `key` are the warp's first, or else those of row lane % 16.
  KILN_DEVICE void copy_keys(const Cursor& at, int page, int key, WarpStage stage) const {
    const int head = at.unit().first_kv_head + head_of_warp(warp);
    copy_rows<KRows>(params.inputs.k, at.request, head, page, key, stage.k());
    copy_rows<VRows>(params.inputs.v, at.request, head, page, key, stage.v());

    const int lane = lane_index();
    if constexpr (kOnePagePerStep) key += lane % kWarpKeys;
    if (kSparse && lane < kWarpKeys) stage.notes().keys[lane] = key;
    if constexpr (kTokenScales) {
      const auto address = [&](const HeadTensor& scales) {
        return key_address(scales, at.request.source, page, key, head);
      };
      copy_word_async(shared_address(stage.notes().k_scales) + 4 * lane,
                      lane < kWarpKeys ? address(params.inputs.k_token_scales)
                                       : address(params.inputs.v_token_scales),
                      key < at.request.kv_len && page_exists(params.batch, page));
    }
  }

  template <typename Rows>
  KILN_DEVICE void copy_rows(const HeadTensor& cache, const Request& request, int head, int page,
                             int key, u32 target) const {
    constexpr int kRowsPerPass = 32 / Rows::kLanes;
    const int first_row = lane_index() / Rows::kLanes;
    const int first_chunk = lane_index() % Rows::kLanes;
    const char* source = key_address(cache, request.source, page, key + first_row, head);
#pragma unroll
    for (int pass = 0; pass < kWarpKeys / kRowsPerPass; ++pass) {
      const int row = first_row + pass * kRowsPerPass;
      const int row_page = kOnePagePerStep ? page : __shfl_sync(kAllLanes, page, row);
      const int row_key = kOnePagePerStep ? key + row : __shfl_sync(kAllLanes, key, row);
      if constexpr (!kOnePagePerStep) {
        source = key_address(cache, request.source, row_page, row_key, head);
      }
      // Keys past the end become zeros: their slots may hold NaN, which no mask removes from V.
      const bool valid = row_key < request.kv_len && page_exists(params.batch, row_page);
#pragma unroll
      for (int first = 0; first < Rows::kChunks; first += Rows::kLanes) {
        const int chunk = first + first_chunk;
        if (Rows::kChunks % Rows::kLanes != 0 && chunk >= Rows::kChunks) continue;
        // Sparse rows are shared by many tokens, and should stay in L2.
        copy_chunk_async<!kSparse>(target + Rows::offset(row, chunk), source + 16 * chunk,
                                   valid && Rows::is_filled(chunk));
      }
      source += kRowsPerPass * cache.token_stride;
    }
  }
};
