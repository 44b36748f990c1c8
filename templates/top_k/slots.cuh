// With a page size, a column is listed as the slot of the cache that holds its key.
#pragma once

#include "common/memory.cuh"
#include "common/paged_batch.cuh"

constexpr bool kListsSlots = kPageSize > 0;
constexpr u32 kPageKeys = kListsSlots ? kPageSize : 1;  // safe to divide by

KILN_DEVICE void prefetch_pages(const PagedBatch& batch, int request, u32 columns) {
  constexpr u32 kSectorEntries = 8;
  const u32 entry = threadIdx.x * kSectorEntries;
  if (entry < ceil_div(columns, kPageKeys)) prefetch_to_l2(&page_id(batch, request, entry));
}

KILN_DEVICE int slot_in_page(u32 page, u32 column) {
  return page < 0x80000000u / kPageKeys ? int(page * kPageKeys + column % kPageKeys) : -1;
}

KILN_DEVICE int index_of_column(const PagedBatch& batch, int request, u32 column) {
  return kListsSlots ? slot_in_page(page_id(batch, request, column / kPageKeys), column) : column;
}

// The same for a short run of columns, whose first pages are fetched long before they are needed.
struct NearPages {
  const PagedBatch& batch;
  int request;
  u32 first_entry;
  u32 pages[2] = {};

  KILN_DEVICE NearPages(const PagedBatch& batch, int request, u32 first_column, u32 columns)
      : batch(batch), request(request), first_entry(first_column / kPageKeys) {
#pragma unroll
    for (int i = 0; i < (kListsSlots ? 2 : 0); ++i) {
      const u32 entry = first_entry + i;
      if (entry * kPageKeys < columns) pages[i] = page_id(batch, request, entry);
    }
  }

  KILN_DEVICE int index_of(u32 column) const {
    const u32 ahead = column / kPageKeys - first_entry;
    if (!kListsSlots || ahead >= 2) return index_of_column(batch, request, column);
    return slot_in_page(ahead == 0 ? pages[0] : pages[1], column);
  }
};
