#pragma once

#include <optional>
#include <string>

namespace kiln {

// How a model is served, with the defaults for what is not set.
struct ModelOptions {
  std::optional<int> tensor_parallel;           // 1
  std::optional<int> expert_parallel;           // 1
  std::optional<int> page_size;                 // 16, or 64 for MLA
  std::optional<std::string> dtype;             // the model's
  std::optional<std::string> kv_dtype;          // that of the model's quantised cache, else `dtype`
  std::optional<bool> batch_invariant;          // false
  std::optional<bool> separate_shared_experts;  // false
  std::optional<bool> gemm;                     // false

  bool operator==(const ModelOptions&) const = default;

  // These, and those of `defaults` where these are not set.
  [[nodiscard]] ModelOptions over(const ModelOptions& defaults) const;
};

class ModelConfig;

// The options, checked and with their defaults filled in.
struct ServingSettings {
  int tensor_parallel = 1;
  int expert_parallel = 1;
  int page_size = 0;
  std::string dtype;
  std::string kv_dtype;
  bool batch_invariant = false;
  bool separate_shared_experts = false;
  bool gemm = false;
};

ServingSettings resolve_options(const ModelOptions& options, const ModelConfig& model);

}  // namespace kiln
