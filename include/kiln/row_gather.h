/* Embedding rows from a table that stays in host memory. core.h has the rules for tensors. */
#ifndef KILN_ROW_GATHER_H
#define KILN_ROW_GATHER_H

#include <kiln/core.h>

#ifdef __cplusplus
extern "C" {
#endif

/* out[t, h] = table[index(t, h) - first_row], or zeros where the table has no such row. So the
 * results for the shards of a table sum to the whole's. */
typedef struct kiln_row_gather_args {
  size_t size;
  const DLTensor* out; /* [tokens, heads, head_dim] */
  /* [rows, head_dim], of "table_dtype". It may be in pinned host memory, as kDLCUDAHost or kDLCPU,
   * and must then stay pinned until the run has ended. Pageable memory is refused. */
  const DLTensor* table;
  /* Of an FP8 table, whose value is stored * scale. NULL means 1. One for the whole table is
   * float32 [] or [1], on the GPU or the CPU. Or [rows, blocks], any strides, on the GPU or pinned:
   * one for each equal block of a row, whose width is a multiple of 16. Those are float8_e8m0fnu,
   * float32 or the descriptor's dtype. */
  const DLTensor* table_scale;
  /* Without "ngram": int32 or int64 [tokens, heads], any strides. */
  const DLTensor* indices;

  /* With "ngram", the heads are in ngram - 1 equal runs, which hash the latest 2, 3, ... tokens.
   * Let id(k) be the id of the token k places back in t's request. In unsigned 64-bit arithmetic,
   *
   *   index(t, h) = head_offsets[h] + (the XOR of id(k) * multipliers[k]) % head_sizes[h].
   *
   * Looking back ends at a negative id: it and all before it count as pad_token. */
  const DLTensor* token_ids; /* int32 or int64 [tokens], any stride */
  /* int32 or int64 [requests, ngram - 1], any strides: the ids before each request's first row,
   * oldest first, and -1 where it has none. NULL: no request has any. */
  const DLTensor* history;
  /* int32 [requests + 1], ascending: request r owns rows q_starts[r] to q_starts[r + 1] - 1. Rows
   * of no request get zeros. NULL: each row is a request, as in a decode step. */
  const DLTensor* q_starts;
  const DLTensor* multipliers;  /* int64 [ngram] */
  const DLTensor* head_sizes;   /* int64 [heads]. A head without a positive size gets zeros */
  const DLTensor* head_offsets; /* int64 [heads] */
  int32_t pad_token;
  int32_t stop_at_pad; /* nonzero: looking back also ends at an earlier token that is pad_token */

  int32_t first_row; /* the index of the table's row 0; not negative */
} kiln_row_gather_args;

KILN_API kiln_status kiln_row_gather_run(const kiln_op* op, const kiln_row_gather_args* args,
                                         void* workspace, size_t workspace_bytes, void* stream);

#ifdef __cplusplus
}
#endif

#endif
