/* The selective scans of Mamba-1 and Mamba-2. core.h has the rules for tensors. */
#ifndef KILN_MAMBA_H
#define KILN_MAMBA_H

#include <kiln/core.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Prompts and decode steps, in any mix. Each channel carries a state h of state_dim values:
 *
 *   step = clamp(softplus(dt + dt_bias), dt_min, dt_max)
 *   h    = exp(step * a) * h + step * x * b
 *   out  = (dot(h, c) + skip * x) * silu(z)
 *
 * In Mamba-2, channels is heads * head_dim, and neighbouring heads form a group. In Mamba-1 each
 * channel is a head, and there is one group. */
typedef struct kiln_mamba_args {
  size_t size;
  const DLTensor* x; /* [tokens, channels] */
  /* [tokens, channels], apart from the inputs. Rows of no request, and those of a padding request,
   * stay unwritten. */
  const DLTensor* out;
  const DLTensor* dt; /* [tokens, heads]; in Mamba-2, with any strides */
  const DLTensor* b;  /* [tokens, groups * state_dim] */
  const DLTensor* c;  /* [tokens, groups * state_dim] */
  const DLTensor* z;  /* with "gate": [tokens, channels] */
  /* float32 and not positive: a checkpoint's -exp(A_log). Mamba-2: [heads]. Mamba-1: compact
   * [channels, state_dim]. */
  const DLTensor* a;
  const DLTensor* dt_bias; /* optional: float32 [heads] */
  const DLTensor* skip;    /* optional: float32 [heads], a checkpoint's D */
  /* Of the descriptor's "state_dtype". Read, then replaced. Mamba-2: [slots, heads, head_dim,
   * state_dim]. Mamba-1: [slots, channels, state_dim]. Each slot is compact. */
  const DLTensor* state;
  /* All three are optional, and as in kiln_short_conv_args. */
  const DLTensor* q_starts;
  const DLTensor* state_slots;
  const DLTensor* has_state;
  float dt_min;
  float dt_max; /* 0: no limit */
  /* Optional: the longest request. It picks the kernels to launch, so a wrong value costs time,
   * never correctness. 0: as long as can be if no request is empty. */
  int32_t max_q_len;
  /* With "norm_groups": [channels], float32 or the descriptor's dtype. Each of that many equal
   * parts of a row of out is divided by sqrt(its mean square + norm_eps), and multiplied by this.
   */
  float norm_eps;
  const DLTensor* norm_weight;
} kiln_mamba_args;

KILN_API kiln_status kiln_mamba_run(const kiln_op* op, const kiln_mamba_args* args, void* workspace,
                                    size_t workspace_bytes, void* stream);

#ifdef __cplusplus
}
#endif

#endif
