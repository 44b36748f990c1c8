/* Attention over a KV cache, and the operations around it. core.h has the rules for tensors. */
#ifndef KILN_ATTENTION_H
#define KILN_ATTENTION_H

#include <kiln/core.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A scalar or tensor that a descriptor's "inputs" declares for its "mask" or "score". A tensor has
 * any sizes above 0 and any strides from 0 up, and spans under 2^31 elements. A scalar has shape
 * []; one of 32 bits may be on the CPU, where it is read during the call and so is fixed in a
 * graph. */
typedef struct kiln_input {
  const char* name;
  const DLTensor* tensor;
} kiln_input;

typedef struct kiln_attention_args {
  size_t size;
  const DLTensor* q; /* [tokens, q_heads, head_dim] */
  /* Paged: [pages, page_size, kv_heads, dim]. Contiguous: [kv_tokens, kv_heads, dim]. dim is
   * head_dim for k and value_dim for v. Slots that no request uses may hold anything, NaN too. */
  const DLTensor* k;
  const DLTensor* v;
  /* [tokens, q_heads, value_dim]. A row that sees no key is 0. Rows of no request stay unwritten.
   */
  const DLTensor* out;
  /* Optional. float32 [tokens, q_heads], any strides: the natural log of the softmax denominator,
   * the sink included, or -infinity where that is 0. */
  const DLTensor* lse;
  /* int32 [requests + 1], ascending: request r owns rows q_starts[r] to q_starts[r + 1] - 1. A
   * causal mask aligns a request's last query with its last key. */
  const DLTensor* q_starts;
  /* int32 [requests]: keys of each request, its new tokens included. Optional for contiguous KV,
   * where it defaults to the differences of kv_starts, and beside last_page_lens. */
  const DLTensor* kv_lens;
  const DLTensor* kv_starts;   /* contiguous KV only: int32 [requests + 1], first row in k and v */
  const DLTensor* block_table; /* paged KV only: int32 or int64 [requests, max_pages] */
  float scale;                 /* of the scores, positive; 0: 1 / sqrt(head_dim) */
  /* Optional: the longest query. It picks the kernels to launch, so a wrong value costs time, never
   * correctness. 0: as long as can be if no request is empty. */
  int32_t max_q_len;
  /* Of FP8 tensors: value = stored * scale, with scale positive. NULL means 1. Each is float32 of
   * shape [], [1], [kv_heads] or [requests, kv_heads], with any strides; a single value may also be
   * on the CPU. With "kv_scales": "token", k_scale and v_scale are required instead, and have the
   * shape of k without its last axis. */
  const DLTensor* q_scale;
  const DLTensor* k_scale;
  const DLTensor* v_scale;
  /* With "sinks": float32 [q_heads], a logit that joins the denominator unscaled. */
  const DLTensor* sinks;
  /* Page lists in CSR form, in place of block_table: request r has the pages from
   * page_ids[page_starts[r]] to page_ids[page_starts[r + 1] - 1]. Its length comes from either
   * kv_lens or last_page_lens. All are int32: [requests + 1], [any] and [requests]. */
  const DLTensor* page_starts;
  const DLTensor* page_ids;
  const DLTensor* last_page_lens;
  /* With "alibi": float32 [q_heads]. A score loses slope * |query position - key position|. */
  const DLTensor* alibi_slopes;
  /* With "tree_mask": int32 [tokens, words]. A query sees its request's new token j only if the
   * causal mask allows it and bit j % 32 of its word j / 32 is set. A request of more than
   * 32 * words queries ignores the bits. */
  const DLTensor* tree_mask;
  /* With "sparse_block": int32 [tokens, kv_heads, count], with a contiguous last axis and any other
   * strides. A query sees only the keys of the listed blocks, where block b starts at its request's
   * key b * sparse_block. The order is free, a negative entry is skipped, and none may repeat. */
  const DLTensor* selected_blocks;
  /* With "inputs": each of them once, in any order. */
  const kiln_input* inputs;
  size_t input_count;
} kiln_attention_args;

/* Multi-head latent attention in absorbed form: all heads share one cache row for each token, whose
 * first 512 values are also the value: the latent part, and with a latent_dim of 448 the rope part
 * too. The shared names are those of kiln_attention_args. */
typedef struct kiln_mla_args {
  size_t size;
  const DLTensor* q_latent; /* [tokens, q_heads, latent_dim] */
  const DLTensor* q_rope;   /* [tokens, q_heads, rope_dim] */
  /* Usually two views of one cache. Paged: [pages, page_size, dim]. Otherwise: [slots, dim]. */
  const DLTensor* kv_latent;
  const DLTensor* kv_rope;
  /* Of an FP8 cache; float32. With "kv_scales": "tensor", one optional value for both parts. With
   * "group", kv_rope has the queries' dtype, and this has the shape of kv_latent with a contiguous
   * last axis of 4. With a latent_dim of 448 it is E8M0 or uint8 instead, with a last axis of 8:
   * a scale for each 64 values and an unused byte. Each row of those is aligned to 8 bytes. */
  const DLTensor* kv_scale;
  const DLTensor* out; /* [tokens, q_heads, 512] */
  const DLTensor* lse;
  /* Dense attention only. */
  const DLTensor* q_starts;
  const DLTensor* kv_lens;
  const DLTensor* block_table;
  /* With "top_k" only: int32 [tokens, top_k], the cache slots that each query sees, where a slot is
   * page * page_size + offset. A slot outside the cache, such as -1, is skipped. */
  const DLTensor* indices;
  float scale; /* of the scores: required, since the cache's width does not imply it */
  /* A struct may end here, and then the rest is zero. */
  const DLTensor* sinks;
  /* With "top_k_lens": int32 [tokens], how many of a query's indices count. The rest cost nothing.
   */
  const DLTensor* top_k_lens;
  /* With "extra_top_k": a second cache under the same softmax, such as DeepSeek-V4's last tokens.
   * These are as kv_latent, kv_rope, kv_scale and indices, with extra_page_size and extra_top_k for
   * page_size and top_k. With "kv_scales": "tensor", kv_scale serves both caches. */
  const DLTensor* extra_latent;
  const DLTensor* extra_rope;
  const DLTensor* extra_scale;
  const DLTensor* extra_indices;
  /* With "rotate_q" or "unrotate_out": as in kiln_append_args. Angle i turns the rope part's dims
   * 2i and 2i + 1. */
  const DLTensor* positions;
  const DLTensor* cos_sin;
  /* With an FP8 "out_dtype": E8M0 or uint8 [tokens, q_heads, 16], written. Each 32 values of out
   * stand for stored * 2^(byte - 127). */
  const DLTensor* out_scale;
  float q_norm_eps; /* with "q_norm": required, and added to the mean of the squares */
} kiln_mla_args;

/* Writes new tokens' keys and values into a cache, rotating and quantising them on the way. */
typedef struct kiln_append_args {
  size_t size;
  const DLTensor* k; /* [tokens, kv_heads, head_dim] */
  const DLTensor* v; /* [tokens, kv_heads, value_dim] */
  /* As k and v of kiln_attention_args. */
  const DLTensor* k_cache;
  const DLTensor* v_cache;
  /* int32 or int64 [tokens]: page * page_size + offset. A slot outside the cache is skipped. */
  const DLTensor* slots;
  /* With "rope_dim". positions: int32 or int64 [tokens]. cos_sin: float32 or the descriptor's
   * dtype, [max_positions, rope_dim], cosines then sines. q: optional [tokens, any heads,
   * head_dim], rotated in place. */
  const DLTensor* positions;
  const DLTensor* cos_sin;
  const DLTensor* q;
  /* Of an FP8 cache; float32. With "kv_scales": "tensor" they are read: optional, of shape [], [1]
   * or [kv_heads], and a single value may be on the CPU. With "token" or "group" they are computed
   * and written, in the shapes that attention and MLA read. */
  const DLTensor* k_scale;
  const DLTensor* v_scale;
} kiln_append_args;

/* Merges attention over disjoint sets of keys into attention over their union. A part whose LSE is
 * infinite saw no key, and its output is not read. */
typedef struct kiln_merge_args {
  size_t size;
  int32_t parts;                    /* 1 to 16 */
  const DLTensor* const* part_outs; /* each [tokens, q_heads, value_dim] */
  const DLTensor* const* part_lses; /* each float32 [tokens, q_heads], natural logs, any strides */
  const DLTensor* out;              /* may be one of part_outs */
  const DLTensor* lse;              /* optional; may be one of part_lses */
} kiln_merge_args;

KILN_API kiln_status kiln_attention_run(const kiln_op* op, const kiln_attention_args* args,
                                        void* workspace, size_t workspace_bytes, void* stream);
KILN_API kiln_status kiln_mla_run(const kiln_op* op, const kiln_mla_args* args, void* workspace,
                                  size_t workspace_bytes, void* stream);
KILN_API kiln_status kiln_append_run(const kiln_op* op, const kiln_append_args* args,
                                     void* workspace, size_t workspace_bytes, void* stream);
KILN_API kiln_status kiln_merge_run(const kiln_op* op, const kiln_merge_args* args, void* workspace,
                                    size_t workspace_bytes, void* stream);

#ifdef __cplusplus
}
#endif

#endif
