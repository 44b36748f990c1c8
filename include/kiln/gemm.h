/* A dense projection whose rows' bits do not depend on the batch. core.h has the rules for tensors.
 */
#ifndef KILN_GEMM_H
#define KILN_GEMM_H

#include <kiln/core.h>

#ifdef __cplusplus
extern "C" {
#endif

/* out = activation(x weight^T + bias) + residual. N, the count of weight rows, is "outputs", twice
 * that under a gated activation, or "outputs" + "router_outputs". */
typedef struct kiln_gemm_args {
  size_t size;
  const DLTensor* x; /* [tokens, inputs] of "x_dtype" */
  /* [tokens, outputs] of "out_dtype". It may be `residual` itself, and overlaps no other input. */
  const DLTensor* out;
  const DLTensor* weight; /* [N, inputs] of "dtype", or E4M3 with FP8 "weights" */
  /* With FP8 "weights": float32 [blocks of N, blocks of inputs], compact. A block is 128 x 128, and
   * gate and up start blocks of their own. */
  const DLTensor* weight_scales;
  /* With an FP8 "x_dtype": float32 [tokens, blocks of inputs], any strides. */
  const DLTensor* x_scales;
  const DLTensor* bias; /* with "bias", optional: [N] of "dtype" */
  /* With "residual", optional: as `out`. The result is rounded to "out_dtype" before it is added.
   */
  const DLTensor* residual;
  /* With "router_outputs", written: float32 [tokens, router_outputs], of the last weight rows. */
  const DLTensor* router_logits;
} kiln_gemm_args;

KILN_API kiln_status kiln_gemm_run(const kiln_op* op, const kiln_gemm_args* args, void* workspace,
                                   size_t workspace_bytes, void* stream);

#ifdef __cplusplus
}
#endif

#endif
