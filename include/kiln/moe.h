/* The mixture-of-experts layer, whole and in parts. core.h has the rules for tensors. */
#ifndef KILN_MOE_H
#define KILN_MOE_H

#include <kiln/core.h>

#ifdef __cplusplus
extern "C" {
#endif

/* One projection of every expert, with N outputs and K inputs; docs/moe.md has each format's
 * shapes. It is embedded in other structs, so it never grows. */
typedef struct kiln_expert_weights {
  /* [experts, N, K]. For a format that runs packed, what kiln_repack_run wrote, scales included. */
  const DLTensor* values;
  const DLTensor* scales;
  const DLTensor* global_scales; /* NVFP4, for kiln_repack_run */
  const DLTensor* zero_points;   /* int4, for kiln_repack_run; NULL: 8 */
  const DLTensor* input_scales;  /* FP8 per tensor, optional: one float32, the input's scale */
  const DLTensor* bias;          /* with "bias", optional: [experts, N] of the descriptor's dtype */
} kiln_expert_weights;

/* out = sum over a token's experts of weight * down(activation(gate x, up x)). Give either
 * router_logits, or expert_ids and expert_weights. The weights hold this rank's experts and then
 * the shared ones. */
typedef struct kiln_moe_args {
  size_t size;
  const DLTensor* x;           /* [tokens, hidden] */
  const DLTensor* out;         /* [tokens, hidden]; may be x itself */
  kiln_expert_weights gate_up; /* N is 2 * intermediate, or intermediate if ungated; K is hidden */
  kiln_expert_weights down;    /* N is hidden; K is intermediate */
  /* float32, bfloat16 or float16 [tokens, experts], any strides. Ties go to the lower expert, and
   * NaN ranks as -infinity. */
  const DLTensor* router_logits;
  /* int32 or int64 [tokens, top_k], any strides. An id outside 0 to experts - 1 skips its slot,
   * and a repeated id counts each time. The weights are used as they are. */
  const DLTensor* expert_ids;
  const DLTensor* expert_weights; /* float32, bfloat16 or float16 [tokens, top_k], any strides */
  /* Optional, beside router_logits: float32 [experts]. Under sigmoid routing it is added to the
   * scores for choosing alone; under softmax routing it is added to the logits. */
  const DLTensor* router_bias;
  /* Required if "local_experts" is below "experts", else optional: int32 [experts], each one's
   * index in the weights. A value outside 0 to local_experts - 1 marks a remote expert, which is
   * skipped. */
  const DLTensor* expert_map;
  /* With "shared_experts", optional: float32, bfloat16 or float16 [tokens, 1]. NULL means 1. */
  const DLTensor* shared_weights;
} kiln_moe_args;

/* The routing of kiln_moe_args alone. */
typedef struct kiln_route_args {
  size_t size;
  const DLTensor* router_logits;
  const DLTensor* router_bias;
  const DLTensor* expert_ids;     /* written: int32 or int64 [tokens, top_k], the best first */
  const DLTensor* expert_weights; /* written: float32 [tokens, top_k] */
} kiln_route_args;

/* One projection of rows that are already grouped by expert, with the descriptor's activation.
 * Rows of no expert are not written, and may hold anything in x. */
typedef struct kiln_grouped_gemm_args {
  size_t size;
  /* Contiguous: [rows, width]. With "masked": [experts, max_rows, width], evenly strided rows. */
  const DLTensor* x;
  const DLTensor* out;
  kiln_expert_weights weights;
  const DLTensor* row_starts; /* contiguous: int32 [experts + 1], ascending */
  const DLTensor* row_counts; /* masked: int32 [experts] */
} kiln_grouped_gemm_args;

/* Turns one projection from its checkpoint's layout into the one that the kernels read. It is made
 * once, at load. The result serves every tile config and GPU, and each expert stays contiguous. */
typedef struct kiln_repack_args {
  size_t size;
  kiln_expert_weights source; /* its bias and input_scales are not used */
  const DLTensor* packed;     /* written: uint8 [experts, the size that kiln_repack_size gives] */
} kiln_repack_args;

/* The packed size of one expert, for a "repack" operation. */
KILN_API kiln_status kiln_repack_size(const kiln_op* op, size_t* bytes);

KILN_API kiln_status kiln_moe_run(const kiln_op* op, const kiln_moe_args* args, void* workspace,
                                  size_t workspace_bytes, void* stream);
KILN_API kiln_status kiln_route_run(const kiln_op* op, const kiln_route_args* args, void* workspace,
                                    size_t workspace_bytes, void* stream);
KILN_API kiln_status kiln_grouped_gemm_run(const kiln_op* op, const kiln_grouped_gemm_args* args,
                                           void* workspace, size_t workspace_bytes, void* stream);
KILN_API kiln_status kiln_repack_run(const kiln_op* op, const kiln_repack_args* args,
                                     void* workspace, size_t workspace_bytes, void* stream);

#ifdef __cplusplus
}
#endif

#endif
