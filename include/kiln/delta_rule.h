/* Recurrent layers with a delta rule: KDA and Gated DeltaNet. core.h has the rules for tensors. */
#ifndef KILN_DELTA_RULE_H
#define KILN_DELTA_RULE_H

#include <kiln/core.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Prompts, decodes and speculative steps in one ragged batch. Each request reads its slot of the
 * pools and leaves its final state there. docs/delta-rule.md has the formulas. */
typedef struct kiln_delta_rule_args {
  size_t size;
  const DLTensor* q; /* [tokens, heads, head_dim], before its L2 norm */
  const DLTensor* k; /* the same */
  const DLTensor* v; /* [tokens, value_heads, value_dim] */
  /* The decay's logits: [tokens, value_heads, head_dim]. With "decay": "head", [tokens,
   * value_heads] with any strides. */
  const DLTensor* gate;
  const DLTensor* beta; /* [tokens, value_heads], any strides: logits, before their sigmoid */
  /* [tokens, value_heads, value_dim]; it overlaps no input. Rows of no request, or of a padding
   * request, stay unwritten. */
  const DLTensor* out;
  const DLTensor* a_log;     /* float32 [value_heads] */
  const DLTensor* gate_bias; /* float32, shaped as one token of `gate`; its last axis contiguous */
  /* Read and written: [slots, value_heads, value_dim, head_dim] of "state_dtype". Each head's
   * matrix is compact. */
  const DLTensor* state;
  /* int32 [requests + 1], ascending: request r owns rows q_starts[r] to q_starts[r + 1] - 1. A
   * request that has no rows and accepts no drafts keeps its slot as it is. NULL: each row is a
   * request, as in a decode step. */
  const DLTensor* q_starts;
  /* int32 [requests], any stride: each request's own slot. One outside the pool, such as -1, marks
   * a padding request. NULL: request r has slot r. */
  const DLTensor* state_slots;
  /* bool, uint8 or int32 [requests], any stride. Where it is 0 the request starts from zeros, and
   * its slot may hold anything. NULL: every request has a state. */
  const DLTensor* has_state;
  float scale; /* of q after its norm, positive; 0: 1 / sqrt(head_dim) */
  /* Optional: the longest request. It picks the kernels to launch, so a wrong value costs time,
   * never correctness. 0: as long as can be if no request is empty. */
  int32_t max_q_len;
  /* With "conv_taps", both with any strides. The channels are those of q, then k, then v. The last
   * tap weighs the token itself, and the state holds earlier inputs, the oldest first. */
  const DLTensor* conv_weight; /* [channels, conv_taps] */
  const DLTensor*
      conv_state; /* read and written: [slots, channels, conv_taps - 1 + draft_tokens] */
  /* With "out_norm". */
  const DLTensor* out_gate;    /* shaped as `out`: logits, before their activation */
  const DLTensor* norm_weight; /* [value_dim] */
  /* With "draft_tokens". A request's last draft_lens[r] tokens get outputs, but wait in `drafts`
   * instead of joining the state. The slot's next run gives in accepted_lens[r] how many of them
   * join it first; the rest are dropped. Both are int32 [requests], from 0 to draft_tokens. */
  const DLTensor* draft_lens;
  const DLTensor* accepted_lens;
  /* Read and written: float32 [slots, draft_tokens, value_heads, 2 * head_dim + value_dim]. */
  const DLTensor* drafts;
} kiln_delta_rule_args;

KILN_API kiln_status kiln_delta_rule_run(const kiln_op* op, const kiln_delta_rule_args* args,
                                         void* workspace, size_t workspace_bytes, void* stream);

#ifdef __cplusplus
}
#endif

#endif
