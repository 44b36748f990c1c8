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

/* Manifold-constrained hyper-connections. `y` updates the streams, by `post` and `comb`. Then
 * `weight` replaces the coefficients with the next sublayer's, and the streams are mixed. */
typedef struct kiln_mhc_args {
  size_t size;
  const DLTensor* streams; /* [tokens, 4, hidden] */
  const DLTensor* y;       /* optional: [tokens, hidden] */
  /* The coefficients are float32, and carry over from run to run. */
  const DLTensor* pre;  /* "single_pass": [tokens, 4]; mixes `out` before it is replaced */
  const DLTensor* post; /* [tokens, 4] */
  const DLTensor* comb; /* [tokens, 4, 4], from source stream to new stream */
  /* Optional, together, and float32: [24, 4 * hidden], [3] and [24]. For the head of a two-pass
   * model they are [4, 4 * hidden], [1] and [4], and the coefficients stay. */
  const DLTensor* weight;
  const DLTensor* scale;
  const DLTensor* bias;
  const DLTensor* norm_weight; /* [hidden]; NULL: `out` is not normalised */
  /* [tokens, hidden]. Without `weight`, it is optional in one pass and NULL in two. */
  const DLTensor* out;
  /* Optional, together, with "fp8_scales": `out` as E4M3 [tokens, hidden], and its float32 scales
   * [tokens, hidden / 128], with any strides. */
  const DLTensor* out_fp8;
  const DLTensor* out_scales;
} kiln_mhc_args;

/* Hyper-connections. Combine adds `y` to each stream, times its `inject`. Then Mix gates the
 * normalised streams into `out`, and replaces `inject` with the next sublayer's. */
typedef struct kiln_hyper_connection_args {
  size_t size;
  const DLTensor* streams;       /* [tokens, 4, hidden] */
  const DLTensor* y;             /* [tokens, hidden]; NULL: no Combine */
  const DLTensor* inject;        /* with `y` or `inject_weight`: float32 [tokens, 4] */
  const DLTensor* out;           /* [tokens, hidden]; NULL: no Mix, and no weights */
  const DLTensor* norm_weight;   /* [4 * hidden] */
  const DLTensor* down_weight;   /* [rank, 4 * hidden] */
  const DLTensor* up_weight;     /* [4 * hidden, rank] */
  const DLTensor* inject_weight; /* [4, 4 * hidden]; NULL: `inject` stays */
} kiln_hyper_connection_args;

KILN_API kiln_status kiln_attn_res_run(const kiln_op* op, const kiln_attn_res_args* args,
                                       void* workspace, size_t workspace_bytes, void* stream);
KILN_API kiln_status kiln_attn_res_summary_run(const kiln_op* op,
                                               const kiln_attn_res_summary_args* args,
                                               void* workspace, size_t workspace_bytes,
                                               void* stream);
KILN_API kiln_status kiln_mhc_run(const kiln_op* op, const kiln_mhc_args* args, void* workspace,
                                  size_t workspace_bytes, void* stream);
KILN_API kiln_status kiln_hyper_connection_run(const kiln_op* op,
                                               const kiln_hyper_connection_args* args,
                                               void* workspace, size_t workspace_bytes,
                                               void* stream);

#ifdef __cplusplus
}
#endif

#endif
