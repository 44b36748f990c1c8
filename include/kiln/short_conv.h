/* The short causal convolution of recurrent layers. core.h has the rules for tensors. */
#ifndef KILN_SHORT_CONV_H
#define KILN_SHORT_CONV_H

#include <kiln/core.h>

#ifdef __cplusplus
extern "C" {
#endif

/* out[t, c] = activation(conv_bias[c] + the sum over k of conv_weight[c, k] * x[t - (taps - 1) + k,
 * c]), where the rows before a request's first come from its state. */
typedef struct kiln_short_conv_args {
  size_t size;
  const DLTensor* x; /* [tokens, channels] */
  /* [tokens, channels]. It may be x only if q_starts is NULL. Rows of no request, and those of a
   * padding request, stay unwritten. */
  const DLTensor* out;
  const DLTensor* conv_weight; /* compact [channels, taps], float32 or the descriptor's dtype */
  const DLTensor* conv_bias;   /* optional: [channels], of either dtype */
  /* [slots, channels, taps - 1]: each request's latest inputs, oldest first. Read, then replaced.
   * A slot is compact, or else has contiguous channels, as the transpose of [taps - 1, channels]
   * has. */
  const DLTensor* conv_state;
  /* int32 [requests + 1], ascending: request r owns rows q_starts[r] to q_starts[r + 1] - 1. A
   * request without rows keeps its state. NULL: each row is a request, as in a decode step. */
  const DLTensor* q_starts;
  /* int32 [requests], any stride: each request's own slot. One outside the pool, such as -1, marks
   * a padding request. NULL: request r has slot r. */
  const DLTensor* state_slots;
  /* bool, uint8 or int32 [requests], any stride. Where it is 0 the request starts from zeros, and
   * its slot may hold anything. NULL: every request has a state. */
  const DLTensor* has_state;
} kiln_short_conv_args;

KILN_API kiln_status kiln_short_conv_run(const kiln_op* op, const kiln_short_conv_args* args,
                                         void* workspace, size_t workspace_bytes, void* stream);

#ifdef __cplusplus
}
#endif

#endif
