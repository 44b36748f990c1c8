/* Choosing the keys that sparse attention reads. core.h has the rules for tensors, and the shared
 * names are those of kiln_attention_args. */
#ifndef KILN_SPARSE_H
#define KILN_SPARSE_H

#include <kiln/core.h>

#ifdef __cplusplus
extern "C" {
#endif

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

KILN_API kiln_status kiln_top_k_run(const kiln_op* op, const kiln_top_k_args* args, void* workspace,
                                    size_t workspace_bytes, void* stream);

#ifdef __cplusplus
}
#endif

#endif
