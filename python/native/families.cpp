#include "families.h"

#include <kiln/kiln.h>

#include <utility>

namespace kiln::python {
namespace {

template <typename Args, auto kRun>
Family family(std::string_view name, int axes_per_token, std::vector<Field> fields) {
  static_assert(sizeof(Args) <= kMaxStructBytes);
  const auto run = [](const kiln_op* op, const void* args, void* workspace, std::size_t bytes,
                      void* stream) {
    return kRun(op, static_cast<const Args*>(args), workspace, bytes, stream);
  };
  return {name, sizeof(Args), run, std::move(fields), axes_per_token};
}

// clang-format off
#define FIELD(kind, name) {#name, Kind::kind, offsetof(Args, name)}
#define OFFSET(weights, name) (offsetof(Args, weights) + offsetof(kiln_expert_weights, name))
#define PART(weights, name) {#weights "_" #name, Kind::kRead, OFFSET(weights, name)}
#define VALUES(weights) {#weights, Kind::kRead, OFFSET(weights, values)}
#define SERVED_WEIGHTS(weights) \
  VALUES(weights), PART(weights, scales), PART(weights, input_scales), PART(weights, bias)
// clang-format on

Family attention() {
  using Args = kiln_attention_args;
  return family<Args, kiln_attention_run>("attention", 2,
                                          {FIELD(kRead, q),
                                           FIELD(kRead, k),
                                           FIELD(kRead, v),
                                           FIELD(kWritten, out),
                                           FIELD(kWritten, lse),
                                           FIELD(kRead, q_starts),
                                           FIELD(kRead, kv_lens),
                                           FIELD(kRead, kv_starts),
                                           FIELD(kRead, block_table),
                                           FIELD(kFloat, scale),
                                           FIELD(kInt, max_q_len),
                                           FIELD(kRead, q_scale),
                                           FIELD(kRead, k_scale),
                                           FIELD(kRead, v_scale),
                                           FIELD(kRead, sinks),
                                           FIELD(kRead, page_starts),
                                           FIELD(kRead, page_ids),
                                           FIELD(kRead, last_page_lens),
                                           FIELD(kRead, alibi_slopes),
                                           FIELD(kRead, tree_mask),
                                           FIELD(kRead, selected_blocks),
                                           FIELD(kInputs, inputs)});
}

Family mla() {
  using Args = kiln_mla_args;
  return family<Args, kiln_mla_run>(
      "mla", 2, {FIELD(kRead, q_latent),    FIELD(kRead, q_rope),      FIELD(kRead, kv_latent),
                 FIELD(kRead, kv_rope),     FIELD(kRead, kv_scale),    FIELD(kWritten, out),
                 FIELD(kWritten, lse),      FIELD(kRead, q_starts),    FIELD(kRead, kv_lens),
                 FIELD(kRead, block_table), FIELD(kRead, indices),     FIELD(kFloat, scale),
                 FIELD(kRead, sinks),       FIELD(kRead, top_k_lens),  FIELD(kRead, extra_latent),
                 FIELD(kRead, extra_rope),  FIELD(kRead, extra_scale), FIELD(kRead, extra_indices),
                 FIELD(kRead, positions),   FIELD(kRead, cos_sin),     FIELD(kWritten, out_scale),
                 FIELD(kFloat, q_norm_eps)});
}

Family indexer() {
  using Args = kiln_indexer_args;
  return family<Args, kiln_indexer_run>(
      "indexer", 2,
      {FIELD(kRead, q), FIELD(kRead, k), FIELD(kRead, k_scale), FIELD(kRead, weights),
       FIELD(kRead, q_starts), FIELD(kRead, kv_lens), FIELD(kRead, block_table),
       FIELD(kWritten, scores), FIELD(kWritten, lens)});
}

Family top_k() {
  using Args = kiln_top_k_args;
  return family<Args, kiln_top_k_run>(
      "top_k", 2,
      {FIELD(kRead, scores), FIELD(kRead, lens), FIELD(kWritten, indices), FIELD(kRead, q_starts),
       FIELD(kRead, block_table)});
}

Family sparse_prefill() {
  using Args = kiln_sparse_prefill_args;
  return family<Args, kiln_sparse_prefill_run>(
      "sparse_prefill", 2,
      {FIELD(kRead, q), FIELD(kRead, k), FIELD(kRead, v), FIELD(kWritten, out),
       FIELD(kWritten, lse), FIELD(kRead, q_starts), FIELD(kRead, kv_lens), FIELD(kRead, kv_starts),
       FIELD(kRead, block_table), FIELD(kFloat, scale), FIELD(kRead, page_starts),
       FIELD(kRead, page_ids), FIELD(kRead, last_page_lens), FIELD(kRead, selected_blocks)});
}

Family append() {
  using Args = kiln_append_args;
  return family<Args, kiln_append_run>(
      "append", 2,
      {FIELD(kRead, k), FIELD(kRead, v), FIELD(kWritten, k_cache), FIELD(kWritten, v_cache),
       FIELD(kRead, slots), FIELD(kRead, positions), FIELD(kRead, cos_sin), FIELD(kWritten, q),
       FIELD(kWritten, k_scale), FIELD(kWritten, v_scale)});
}

Family merge() {
  using Args = kiln_merge_args;
  return family<Args, kiln_merge_run>("merge", 2,
                                      {FIELD(kWritten, out), FIELD(kWritten, lse),
                                       FIELD(kParts, part_outs), FIELD(kParts, part_lses)});
}

Family delta_rule() {
  using Args = kiln_delta_rule_args;
  return family<Args, kiln_delta_rule_run>("delta_rule", 2,
                                           {FIELD(kRead, q),           FIELD(kRead, k),
                                            FIELD(kRead, v),           FIELD(kRead, gate),
                                            FIELD(kRead, beta),        FIELD(kWritten, out),
                                            FIELD(kRead, a_log),       FIELD(kRead, gate_bias),
                                            FIELD(kWritten, state),    FIELD(kRead, q_starts),
                                            FIELD(kRead, state_slots), FIELD(kRead, has_state),
                                            FIELD(kFloat, scale),      FIELD(kInt, max_q_len),
                                            FIELD(kRead, conv_weight), FIELD(kWritten, conv_state),
                                            FIELD(kRead, out_gate),    FIELD(kRead, norm_weight),
                                            FIELD(kRead, draft_lens),  FIELD(kRead, accepted_lens),
                                            FIELD(kWritten, drafts)});
}

Family moe() {
  using Args = kiln_moe_args;
  return family<Args, kiln_moe_run>(
      "moe", 1,
      {FIELD(kRead, x), FIELD(kWritten, out), FIELD(kRead, expert_ids),
       FIELD(kRead, expert_weights), FIELD(kRead, router_logits), SERVED_WEIGHTS(gate_up),
       SERVED_WEIGHTS(down), FIELD(kRead, router_bias), FIELD(kRead, expert_map),
       FIELD(kRead, shared_weights)});
}

Family attn_res() {
  using Args = kiln_attn_res_args;
  return family<Args, kiln_attn_res_run>(
      "attn_res", 1,
      {FIELD(kWritten, prefix), FIELD(kRead, y), FIELD(kRead, blocks), FIELD(kRead, summary),
       FIELD(kRead, summary_lse), FIELD(kRead, query), FIELD(kRead, norm_weight),
       FIELD(kWritten, out), FIELD(kInt, restart)});
}

Family attn_res_summary() {
  using Args = kiln_attn_res_summary_args;
  return family<Args, kiln_attn_res_summary_run>(
      "attn_res_summary", 2,
      {FIELD(kRead, blocks), FIELD(kRead, queries), FIELD(kWritten, summaries),
       FIELD(kWritten, lse)});
}

Family mhc() {
  using Args = kiln_mhc_args;
  return family<Args, kiln_mhc_run>(
      "mhc", 2,
      {FIELD(kWritten, streams), FIELD(kRead, y), FIELD(kWritten, pre), FIELD(kWritten, post),
       FIELD(kWritten, comb), FIELD(kRead, weight), FIELD(kRead, scale), FIELD(kRead, bias),
       FIELD(kRead, norm_weight), FIELD(kWritten, out), FIELD(kWritten, out_fp8),
       FIELD(kWritten, out_scales)});
}

Family hyper_connection() {
  using Args = kiln_hyper_connection_args;
  return family<Args, kiln_hyper_connection_run>(
      "hyper_connection", 2,
      {FIELD(kWritten, streams), FIELD(kRead, y), FIELD(kWritten, inject), FIELD(kWritten, out),
       FIELD(kRead, norm_weight), FIELD(kRead, down_weight), FIELD(kRead, up_weight),
       FIELD(kRead, inject_weight)});
}

Family route() {
  using Args = kiln_route_args;
  return family<Args, kiln_route_run>("route", 1,
                                      {FIELD(kRead, router_logits), FIELD(kWritten, expert_ids),
                                       FIELD(kWritten, expert_weights), FIELD(kRead, router_bias)});
}

Family placement() {
  using Args = kiln_placement_args;
  return family<Args, kiln_placement_run>(
      "placement", 1,
      {FIELD(kRead, expert_ids), FIELD(kRead, counts), FIELD(kWritten, dest_ranks),
       FIELD(kWritten, dest_rows), FIELD(kWritten, row_starts), FIELD(kWritten, row_counts),
       FIELD(kWritten, copied_experts), FIELD(kInt, rank), FIELD(kInt, row_multiple)});
}

Family row_gather() {
  using Args = kiln_row_gather_args;
  return family<Args, kiln_row_gather_run>(
      "row_gather", 2,
      {FIELD(kWritten, out), FIELD(kRead, table), FIELD(kRead, table_scale), FIELD(kRead, indices),
       FIELD(kRead, token_ids), FIELD(kRead, history), FIELD(kRead, q_starts),
       FIELD(kRead, multipliers), FIELD(kRead, head_sizes), FIELD(kRead, head_offsets),
       FIELD(kInt, pad_token), FIELD(kInt, stop_at_pad), FIELD(kInt, first_row)});
}

Family grouped_gemm() {
  using Args = kiln_grouped_gemm_args;
  return family<Args, kiln_grouped_gemm_run>(
      "grouped_gemm", 1,
      {FIELD(kRead, x), FIELD(kWritten, out), FIELD(kRead, row_starts), FIELD(kRead, row_counts),
       SERVED_WEIGHTS(weights)});
}

Family gemm() {
  using Args = kiln_gemm_args;
  return family<Args, kiln_gemm_run>(
      "gemm", 1,
      {FIELD(kRead, x), FIELD(kWritten, out), FIELD(kRead, weight), FIELD(kRead, weight_scales),
       FIELD(kRead, x_scales), FIELD(kRead, bias), FIELD(kRead, residual),
       FIELD(kWritten, router_logits)});
}

Family repack() {
  using Args = kiln_repack_args;
  return family<Args, kiln_repack_run>(
      "repack", 1,
      {FIELD(kWritten, packed), VALUES(source), PART(source, scales), PART(source, global_scales),
       PART(source, zero_points)});
}

Family mamba() {
  using Args = kiln_mamba_args;
  return family<Args, kiln_mamba_run>(
      "mamba", 1,
      {FIELD(kRead, x), FIELD(kWritten, out), FIELD(kRead, dt), FIELD(kRead, b), FIELD(kRead, c),
       FIELD(kRead, z), FIELD(kRead, a), FIELD(kRead, dt_bias), FIELD(kRead, skip),
       FIELD(kWritten, state), FIELD(kRead, q_starts), FIELD(kRead, state_slots),
       FIELD(kRead, has_state), FIELD(kFloat, dt_min), FIELD(kFloat, dt_max),
       FIELD(kInt, max_q_len), FIELD(kFloat, norm_eps), FIELD(kRead, norm_weight)});
}

Family short_conv() {
  using Args = kiln_short_conv_args;
  return family<Args, kiln_short_conv_run>(
      "short_conv", 1,
      {FIELD(kRead, x), FIELD(kWritten, out), FIELD(kRead, conv_weight), FIELD(kRead, conv_bias),
       FIELD(kWritten, conv_state), FIELD(kRead, q_starts), FIELD(kRead, state_slots),
       FIELD(kRead, has_state)});
}

}  // namespace

const std::vector<Family>& families() {
  static const std::vector<Family> all = {attention(),
                                          mla(),
                                          indexer(),
                                          top_k(),
                                          sparse_prefill(),
                                          append(),
                                          merge(),
                                          delta_rule(),
                                          mamba(),
                                          short_conv(),
                                          moe(),
                                          route(),
                                          placement(),
                                          row_gather(),
                                          grouped_gemm(),
                                          gemm(),
                                          repack(),
                                          attn_res(),
                                          attn_res_summary(),
                                          mhc(),
                                          hyper_connection()};
  return all;
}

}  // namespace kiln::python
