// Owning handles and exceptions over kiln.h, which states every contract. It needs C++17.
#ifndef KILN_KILN_HPP
#define KILN_KILN_HPP

#include <kiln/kiln.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

namespace kiln {
// Keeps these names apart from the library's own at link time.
inline namespace v1 {

class Exception : public std::runtime_error {
 public:
  Exception(kiln_status status, const char* message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] kiln_status status() const noexcept { return status_; }

 private:
  kiln_status status_;
};

inline void throw_on_failure(kiln_status status) {
  if (status != KILN_OK) throw Exception(status, kiln_last_error());
}

// False where Kiln has no kernel, and kiln_last_error() then says why. A malformed descriptor
// throws.
[[nodiscard]] inline bool is_supported(const std::string& descriptor, const char* arch = nullptr) {
  const kiln_status status = kiln_op_supported(descriptor.c_str(), arch);
  if (status != KILN_UNSUPPORTED) throw_on_failure(status);
  return status == KILN_OK;
}

// The wrappers take structs by value and set their `size`.
class Runtime {
 public:
  explicit Runtime(kiln_runtime_options options = {}) {
    options.size = sizeof options;
    kiln_runtime* runtime = nullptr;
    throw_on_failure(kiln_runtime_create(&options, &runtime));
    handle_.reset(runtime);
  }

  [[nodiscard]] kiln_runtime* get() const noexcept { return handle_.get(); }

 private:
  std::unique_ptr<kiln_runtime, void (*)(kiln_runtime*)> handle_{nullptr, kiln_runtime_destroy};
};

class Op {
 public:
  Op(const Runtime& runtime, const std::string& descriptor, std::int32_t device = 0) {
    kiln_op* op = nullptr;
    throw_on_failure(kiln_op_create(runtime.get(), descriptor.c_str(), device, &op));
    handle_.reset(op);
  }

  [[nodiscard]] std::size_t workspace_size(std::int64_t max_tokens,
                                           std::int64_t max_requests = 0) const {
    const kiln_limits limits{sizeof limits, max_tokens, max_requests};
    std::size_t bytes = 0;
    throw_on_failure(kiln_op_workspace_size(get(), &limits, &bytes));
    return bytes;
  }

  [[nodiscard]] std::size_t repack_size() const {
    std::size_t bytes = 0;
    throw_on_failure(kiln_repack_size(get(), &bytes));
    return bytes;
  }

  void run(kiln_attention_args args, void* workspace, std::size_t workspace_bytes,
           void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_attention_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_mla_args args, void* workspace, std::size_t workspace_bytes, void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_mla_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_append_args args, void* workspace, std::size_t workspace_bytes,
           void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_append_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_merge_args args, void* workspace, std::size_t workspace_bytes, void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_merge_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_delta_rule_args args, void* workspace, std::size_t workspace_bytes,
           void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_delta_rule_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_indexer_args args, void* workspace, std::size_t workspace_bytes,
           void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_indexer_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_top_k_args args, void* workspace, std::size_t workspace_bytes, void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_top_k_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_sparse_prefill_args args, void* workspace, std::size_t workspace_bytes,
           void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_sparse_prefill_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_moe_args args, void* workspace, std::size_t workspace_bytes, void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_moe_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_route_args args, void* workspace, std::size_t workspace_bytes, void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_route_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_placement_args args, void* workspace, std::size_t workspace_bytes,
           void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_placement_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_row_gather_args args, void* workspace, std::size_t workspace_bytes,
           void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_row_gather_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_attn_res_args args, void* workspace, std::size_t workspace_bytes,
           void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_attn_res_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_attn_res_summary_args args, void* workspace, std::size_t workspace_bytes,
           void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_attn_res_summary_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_mhc_args args, void* workspace, std::size_t workspace_bytes, void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_mhc_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_hyper_connection_args args, void* workspace, std::size_t workspace_bytes,
           void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_hyper_connection_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_grouped_gemm_args args, void* workspace, std::size_t workspace_bytes,
           void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_grouped_gemm_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_gemm_args args, void* workspace, std::size_t workspace_bytes, void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_gemm_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_repack_args args, void* workspace, std::size_t workspace_bytes,
           void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_repack_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_mamba_args args, void* workspace, std::size_t workspace_bytes, void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_mamba_run(get(), &args, workspace, workspace_bytes, stream));
  }

  void run(kiln_short_conv_args args, void* workspace, std::size_t workspace_bytes,
           void* stream) const {
    args.size = sizeof args;
    throw_on_failure(kiln_short_conv_run(get(), &args, workspace, workspace_bytes, stream));
  }

  [[nodiscard]] kiln_op* get() const noexcept { return handle_.get(); }

 private:
  std::unique_ptr<kiln_op, void (*)(kiln_op*)> handle_{nullptr, kiln_op_destroy};
};

}  // namespace v1
}  // namespace kiln

#endif
