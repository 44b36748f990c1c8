// Gives DRAM work while the blocks find their shares, which takes two dependent loads. Everything
// here is for one warp of each block.
#pragma once

#include "attention/decode_schedule.cuh"
#include "common/memory.cuh"

// The starts of a table's rows, a sector for each lane of the grid.
template <typename RowAddress>
KILN_DEVICE void prefetch_rows(u32 rows, int row_words, RowAddress row_address) {
  const u32 sector = blockIdx.x * 32 + lane_index();
  const int word = sector / rows * 8;
  if (word < row_words) prefetch_to_l2(row_address(sector % rows) + word);
}

constexpr i64 kPageBytes = i64(kPageKeys) * kKvHeads * kHeadDim * kKvBytes;
constexpr bool kPageOffsetsFit = kPageBytes <= 1 << 30;

// A piece of a request's first pages for each of a few lanes. Some block reads them later.
KILN_DEVICE void prefetch_first_pages(const DecodeParams& params) {
  // All blocks' pieces take DRAM a little over a microsecond.
  constexpr int kPiecesPerBlock = 8;
  constexpr int kPieceBytes = 4096;
  constexpr int kPagePieces = ceil_div<i64>(kPageBytes, kPieceBytes);

  const Batch& batch = params.batch;
  const u32 index = blockIdx.x % batch.requests;
  const u32 piece = blockIdx.x / batch.requests * kPiecesPerBlock + lane_index();
  const int entry = piece / 2 / kPagePieces;
  if (lane_index() >= kPiecesPerBlock || entry >= batch.capacity) return;
  const int page = batch.page_ids[index * batch.table_row_words + entry * batch.table_entry_words];
  const int kv_len = batch.kv_lens[index];

  const bool is_value = piece % 2 != 0;
  const HeadTensor cache = is_value ? params.inputs.v : params.inputs.k;
  const int row_bytes = (is_value ? kValueDim : kHeadDim) * kKvBytes;
  const int page_bytes = kPageKeys * kKvHeads * row_bytes;
  const bool is_compact =
      (kPageKeys - 1) * cache.token_stride + (kKvHeads - 1) * cache.head_stride + row_bytes ==
      page_bytes;
  const int offset = piece / 2 % kPagePieces * kPieceBytes;
  if (is_compact & (offset < page_bytes) & (entry * kPageKeys < kv_len) &
      page_exists(batch, page)) {
    prefetch_range_to_l2(cache.data + page * cache.page_stride + offset,
                         min(kPieceBytes, page_bytes - offset));
  }
}

KILN_DEVICE void prefetch_inputs(const DecodeParams& params) {
  const Batch& batch = params.batch;
  if constexpr (kSparse) {
    prefetch_rows(batch.tokens * kKvHeads, params.selected_count, [&](u32 row) {
      return reinterpret_cast<const int*>(
          token_address(params.selected_blocks, row / kKvHeads, row % kKvHeads));
    });
  }
  if constexpr (kPaged) {
    const bool has_table = batch.kv_starts == nullptr;
    prefetch_rows(has_table ? batch.requests : 1, batch.capacity * batch.table_entry_words,
                  [&](u32 row) { return batch.page_ids + row * batch.table_row_words; });
    constexpr bool kReadsFirstPages = !kSparse && !kLocal && !kMaskCode;
    if (kReadsFirstPages && kPageOffsetsFit && has_table) prefetch_first_pages(params);
  }
}
