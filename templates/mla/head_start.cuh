// Keeps DRAM busy while the blocks work out their shares, by fetching into L2 what some block will
// need whatever the shares. It falls to the last warps, which schedule only in large batches.
#pragma once

#include "common/table_prefetch.cuh"
#include "common/tma.cuh"
#include "mla/gather.cuh"

// For each block: as many as DRAM delivers before the first real loads go out.
constexpr int kEarlyKeys = 32;

// Unlike the rest, this may come before the wait for the previous kernel.
KILN_DEVICE void prefetch_cache_maps(const Params& params) {
  if (kUsesTma && threadIdx.x == 32 && params.batch.kv_capacity > 0) {
    prefetch_tensor_map(params.latent_map);
    prefetch_tensor_map(params.rope_map);
  }
}

KILN_DEVICE void prefetch_tables(const Params& params) {
  const Batch& batch = params.batch;
  prefetch_table(batch.table, batch.requests, batch.table_row_words,
                 kSparse ? kTopK : batch.kv_capacity / kPageKeys, batch.table_entry_words);
  prefetch_table(params.extra.indices, batch.tokens, params.extra.row_words, kExtraTopK, 1);
  if constexpr (kRotates) {
    const int words = params.positions.is_int64 ? 2 : 1;
    prefetch_table(static_cast<const int*>(params.positions.data), batch.tokens,
                   params.positions.stride * words, 1, words);
  }
  prefetch_sinks(params);
}

KILN_DEVICE void prefetch_query(const Params& params, u32 row) {
  prefetch_range_to_l2(query_row(params.q_latent, row), kLatentDim * sizeof(Element));
  prefetch_range_to_l2(query_row(params.q_rope, row), kRopeDim * sizeof(Element));
}

// For one warp. The blocks deal out the requests' first keys, in runs that do not cross a page.
KILN_DEVICE void prefetch_first_keys(const Params& params) {
  constexpr int kRunKeys = (kPageKeys | kEarlyKeys) & -(kPageKeys | kEarlyKeys);
  constexpr int kRowBytes = kLatentDim * (kFp8 ? 1 : sizeof(Element));
  const Batch& batch = params.batch;
  const RowTensor& latent = params.cache.latent;
  const int request = blockIdx.x % batch.requests;
  const int key = blockIdx.x / batch.requests * kEarlyKeys + lane_index() * kRunKeys;
  const bool compact = u64(latent.inner_stride) <= 2 * kRowBytes;
  if (!compact || lane_index() * kRunKeys >= kEarlyKeys || key >= batch.kv_capacity) return;
  const int kv_len = batch.kv_lens[request];
  const u32 page =
      batch.table[request * batch.table_row_words + key / kPageKeys * batch.table_entry_words];
  if ((key < kv_len) & (page < batch.entry_limit)) {
    prefetch_range_to_l2(row_at(latent, page, key % kPageKeys),
                         (kRunKeys - 1) * latent.inner_stride + kRowBytes);
  }
}

// For the whole block. A warp issues its lanes' prefetches one by one, so it takes just 8 queries.
KILN_DEVICE void take_head_start(const Params& params) {
  prefetch_tables(params);
  const int from_end = kThreads - 1 - threadIdx.x;
  if (from_end < 32) {
    if constexpr (!kSparse) prefetch_first_keys(params);
  } else if (const int own = (from_end - 32) / 4; from_end % 4 == 0 && own < kRows) {
    const u32 row = blockIdx.x * kRows + own;
    if (row / kHeads < params.batch.tokens) prefetch_query(params, row);
  }
  __syncwarp();
}
