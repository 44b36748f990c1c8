/* What newer models put in place of the residual sum. core.h has the rules for tensors, and
 * docs/residual.md the formulas.
 *
 * A run stands between two sublayers: it folds `y`, the output of the one before, into the residual
 * in place, and writes `out`, the input of the next. `out` may be `y`. */
#ifndef KILN_RESIDUAL_H
#define KILN_RESIDUAL_H

#include <kiln/core.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Attention residuals: a softmax over the stored block sums and the current block's running sum. */
typedef struct kiln_attn_res_args {
  size_t size;
  const DLTensor* prefix;      /* [tokens, hidden], the running sum; `y` is added to it */
  const DLTensor* y;           /* optional: [tokens, hidden] */
  const DLTensor* blocks;      /* optional: [tokens, blocks, hidden] */
  const DLTensor* summary;     /* in place of `blocks`: [tokens, hidden], one query's summaries */
  const DLTensor* summary_lse; /* with `summary`: float32 [tokens], any stride */
  const DLTensor* query;       /* float32 [hidden]: the query times the key norm's weight */
  const DLTensor* norm_weight; /* [hidden]; NULL: `out` is not normalised */
  const DLTensor* out;         /* [tokens, hidden] */
  int32_t restart;             /* 1: `y` replaces `prefix`, which may hold anything */
} kiln_attn_res_args;

/* Attends to the stored block sums with the queries of many sublayers, in one pass. */
typedef struct kiln_attn_res_summary_args {
  size_t size;
  const DLTensor* blocks;    /* [tokens, 1 to max_blocks, hidden] */
  const DLTensor* queries;   /* float32 [queries, hidden] */
  const DLTensor* summaries; /* written: [tokens, queries, hidden] */
  const DLTensor* lse;       /* written: float32 [tokens, queries], natural logs, any strides */
} kiln_attn_res_summary_args;

KILN_API kiln_status kiln_attn_res_run(const kiln_op* op, const kiln_attn_res_args* args,
                                       void* workspace, size_t workspace_bytes, void* stream);
KILN_API kiln_status kiln_attn_res_summary_run(const kiln_op* op,
                                               const kiln_attn_res_summary_args* args,
                                               void* workspace, size_t workspace_bytes,
                                               void* stream);

#ifdef __cplusplus
}
#endif

#endif
