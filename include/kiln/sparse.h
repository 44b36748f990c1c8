/* Choosing the keys that sparse attention reads. core.h has the rules for tensors, and the shared
 * names are those of kiln_attention_args. */
#ifndef KILN_SPARSE_H
#define KILN_SPARSE_H

#include <kiln/core.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Scores the cached index keys that each query may see. A column of the result is a key, or with
 * "sparse_block" a block of keys. */
typedef struct kiln_indexer_args {
  size_t size;
  const DLTensor* q; /* [tokens, q_heads, head_dim], of the cache's dtype */
  /* [pages, page_size, head_dim]. Slots that no request uses may hold anything, NaN too. */
  const DLTensor* k;
  /* Of an FP8 cache: float32 [pages, page_size], any strides. key = stored * scale, scale >= 0. */
  const DLTensor* k_scale;
  /* Optional, and not with "sparse_block": float32 [tokens, q_heads], any strides. NULL means 1.
   * They carry the scales of FP8 queries too. */
  const DLTensor* weights;
  const DLTensor* q_starts;
  const DLTensor* kv_lens; /* in tokens, even where "key_tokens" of them share a key */
  const DLTensor* block_table;
  /* float32 [tokens, 1, columns], or with "sparse_block" [tokens, q_heads, columns]. Only a token's
   * first `lens` columns are written. Keys that it has no columns for go unseen. */
  const DLTensor* scores;
  const DLTensor* lens; /* int32 [tokens], written: 0 for a token of no request */
} kiln_indexer_args;

/* Lists the columns of each row's top_k highest scores. Of equal scores the lower column wins, and
 * -0 equals 0. NaN and -infinity are never listed. */
typedef struct kiln_top_k_args {
  size_t size;
  const DLTensor* scores; /* float32 [tokens, heads, columns]; a row is a vector */
  /* Optional. int32 [tokens]: only this many leading columns of a token's rows are read. */
  const DLTensor* lens;
  /* int32 [tokens, heads, top_k], with a contiguous last axis: in the order of their columns, then
   * -1 for each that is lacking. */
  const DLTensor* indices;
  /* With "page_size", column c is listed as the slot that holds key c of the token's request:
   * page * page_size + offset. A token of no request lists nothing. */
  const DLTensor* q_starts;
  const DLTensor* block_table;
} kiln_top_k_args;

/* Causal attention over selected blocks, organised for prompts: a block of keys is read once for
 * many queries. Every field, and the result, is as in kiln_attention_args under "sparse_block". */
typedef struct kiln_sparse_prefill_args {
  size_t size;
  const DLTensor* q;
  const DLTensor* k;
  const DLTensor* v;
  const DLTensor* out;
  const DLTensor* lse;
  const DLTensor* q_starts;
  const DLTensor* kv_lens;
  const DLTensor* kv_starts;
  const DLTensor* block_table;
  float scale;
  const DLTensor* page_starts;
  const DLTensor* page_ids;
  const DLTensor* last_page_lens;
  const DLTensor* selected_blocks; /* its count is at most the descriptor's top_k */
} kiln_sparse_prefill_args;

KILN_API kiln_status kiln_indexer_run(const kiln_op* op, const kiln_indexer_args* args,
                                      void* workspace, size_t workspace_bytes, void* stream);
KILN_API kiln_status kiln_top_k_run(const kiln_op* op, const kiln_top_k_args* args, void* workspace,
                                    size_t workspace_bytes, void* stream);
KILN_API kiln_status kiln_sparse_prefill_run(const kiln_op* op,
                                             const kiln_sparse_prefill_args* args, void* workspace,
                                             size_t workspace_bytes, void* stream);

#ifdef __cplusplus
}
#endif

#endif
