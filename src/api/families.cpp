// The C functions that are particular to one family.
#include <kiln/kiln.h>

#include <cstddef>
#include <cstring>
#include <string>
#include <string_view>

#include "api/op_handle.h"
#include "ops/repack/operation.h"

namespace kiln::api {
namespace {

template <typename Args>
kiln_status run(std::string_view family, const char* args_type, const kiln_op* handle,
                const Args* args, void* workspace, std::size_t workspace_bytes, void* stream) {
  return guarded([&] {
    const kiln_op& op = required_op(handle);
    if (op.family != family) {
      fail(KILN_INVALID_ARGUMENT, "op was created as \"{0}\", not \"{1}\"; call kiln_{0}_run",
           op.family, family);
    }
    op.loaded.run(&required_struct(args, "args", args_type), workspace, workspace_bytes,
                  {static_cast<CUstream>(stream), op.dependent_launch});
  });
}

}  // namespace
}  // namespace kiln::api

namespace api = kiln::api;

kiln_status kiln_repack_size(const kiln_op* op, size_t* bytes) {
  return api::guarded([&] {
    api::required(bytes, "bytes", "the address of a size_t") = 0;
    if (const std::string& family = api::required_op(op).family; family != "repack") {
      kiln::fail(KILN_INVALID_ARGUMENT, R"(op was created as "{}"; pass one created as "repack")",
                 family);
    }
    *bytes = kiln::repack::packed_bytes(op->loaded.operation().descriptor());
  });
}

kiln_status kiln_attention_run(const kiln_op* op, const kiln_attention_args* args, void* workspace,
                               size_t workspace_bytes, void* stream) {
  return api::run("attention", "kiln_attention_args", op, args, workspace, workspace_bytes, stream);
}

kiln_status kiln_mla_run(const kiln_op* op, const kiln_mla_args* args, void* workspace,
                         size_t workspace_bytes, void* stream) {
  // The struct once ended before `sinks`.
  constexpr std::size_t kShortBytes = offsetof(kiln_mla_args, sinks);
  kiln_mla_args whole{};
  if (args != nullptr && args->size == kShortBytes) {
    std::memcpy(&whole, args, kShortBytes);
    whole.size = sizeof whole;
    args = &whole;
  }
  return api::run("mla", "kiln_mla_args", op, args, workspace, workspace_bytes, stream);
}

kiln_status kiln_indexer_run(const kiln_op* op, const kiln_indexer_args* args, void* workspace,
                             size_t workspace_bytes, void* stream) {
  return api::run("indexer", "kiln_indexer_args", op, args, workspace, workspace_bytes, stream);
}

kiln_status kiln_top_k_run(const kiln_op* op, const kiln_top_k_args* args, void* workspace,
                           size_t workspace_bytes, void* stream) {
  return api::run("top_k", "kiln_top_k_args", op, args, workspace, workspace_bytes, stream);
}

kiln_status kiln_sparse_prefill_run(const kiln_op* op, const kiln_sparse_prefill_args* args,
                                    void* workspace, size_t workspace_bytes, void* stream) {
  return api::run("sparse_prefill", "kiln_sparse_prefill_args", op, args, workspace,
                  workspace_bytes, stream);
}

kiln_status kiln_append_run(const kiln_op* op, const kiln_append_args* args, void* workspace,
                            size_t workspace_bytes, void* stream) {
  return api::run("append", "kiln_append_args", op, args, workspace, workspace_bytes, stream);
}

kiln_status kiln_merge_run(const kiln_op* op, const kiln_merge_args* args, void* workspace,
                           size_t workspace_bytes, void* stream) {
  return api::run("merge", "kiln_merge_args", op, args, workspace, workspace_bytes, stream);
}

kiln_status kiln_delta_rule_run(const kiln_op* op, const kiln_delta_rule_args* args,
                                void* workspace, size_t workspace_bytes, void* stream) {
  return api::run("delta_rule", "kiln_delta_rule_args", op, args, workspace, workspace_bytes,
                  stream);
}

kiln_status kiln_placement_run(const kiln_op* op, const kiln_placement_args* args, void* workspace,
                               size_t workspace_bytes, void* stream) {
  return api::run("placement", "kiln_placement_args", op, args, workspace, workspace_bytes, stream);
}

kiln_status kiln_row_gather_run(const kiln_op* op, const kiln_row_gather_args* args,
                                void* workspace, size_t workspace_bytes, void* stream) {
  return api::run("row_gather", "kiln_row_gather_args", op, args, workspace, workspace_bytes,
                  stream);
}

kiln_status kiln_attn_res_run(const kiln_op* op, const kiln_attn_res_args* args, void* workspace,
                              size_t workspace_bytes, void* stream) {
  return api::run("attn_res", "kiln_attn_res_args", op, args, workspace, workspace_bytes, stream);
}

kiln_status kiln_attn_res_summary_run(const kiln_op* op, const kiln_attn_res_summary_args* args,
                                      void* workspace, size_t workspace_bytes, void* stream) {
  return api::run("attn_res_summary", "kiln_attn_res_summary_args", op, args, workspace,
                  workspace_bytes, stream);
}

kiln_status kiln_mhc_run(const kiln_op* op, const kiln_mhc_args* args, void* workspace,
                         size_t workspace_bytes, void* stream) {
  return api::run("mhc", "kiln_mhc_args", op, args, workspace, workspace_bytes, stream);
}

kiln_status kiln_hyper_connection_run(const kiln_op* op, const kiln_hyper_connection_args* args,
                                      void* workspace, size_t workspace_bytes, void* stream) {
  return api::run("hyper_connection", "kiln_hyper_connection_args", op, args, workspace,
                  workspace_bytes, stream);
}

kiln_status kiln_route_run(const kiln_op* op, const kiln_route_args* args, void* workspace,
                           size_t workspace_bytes, void* stream) {
  return api::run("route", "kiln_route_args", op, args, workspace, workspace_bytes, stream);
}

kiln_status kiln_grouped_gemm_run(const kiln_op* op, const kiln_grouped_gemm_args* args,
                                  void* workspace, size_t workspace_bytes, void* stream) {
  return api::run("grouped_gemm", "kiln_grouped_gemm_args", op, args, workspace, workspace_bytes,
                  stream);
}

kiln_status kiln_gemm_run(const kiln_op* op, const kiln_gemm_args* args, void* workspace,
                          size_t workspace_bytes, void* stream) {
  return api::run("gemm", "kiln_gemm_args", op, args, workspace, workspace_bytes, stream);
}

kiln_status kiln_repack_run(const kiln_op* op, const kiln_repack_args* args, void* workspace,
                            size_t workspace_bytes, void* stream) {
  return api::run("repack", "kiln_repack_args", op, args, workspace, workspace_bytes, stream);
}

kiln_status kiln_moe_run(const kiln_op* op, const kiln_moe_args* args, void* workspace,
                         size_t workspace_bytes, void* stream) {
  return api::run("moe", "kiln_moe_args", op, args, workspace, workspace_bytes, stream);
}

kiln_status kiln_mamba_run(const kiln_op* op, const kiln_mamba_args* args, void* workspace,
                           size_t workspace_bytes, void* stream) {
  return api::run("mamba", "kiln_mamba_args", op, args, workspace, workspace_bytes, stream);
}

kiln_status kiln_short_conv_run(const kiln_op* op, const kiln_short_conv_args* args,
                                void* workspace, size_t workspace_bytes, void* stream) {
  return api::run("short_conv", "kiln_short_conv_args", op, args, workspace, workspace_bytes,
                  stream);
}
