#include "deploy/model_options.h"

#include "deploy/model_config.h"
#include "support/error.h"

namespace kiln {
namespace {

constexpr int kMaxRanks = 1024;
constexpr int kMaxPageSize = 65536;

int in_range(std::string_view name, int value, int min, int max) {
  if (value < min || value > max) {
    fail(KILN_INVALID_ARGUMENT, "{} is {}; give an integer from {} to {}", name, value, min, max);
  }
  return value;
}

// From vLLM's and PyTorch's spellings to the descriptors'.
std::string dtype_name(const std::string& name) {
  if (name == "bfloat16") return "bf16";
  if (name == "float16" || name == "half") return "fp16";
  return name == "fp8" ? "fp8_e4m3" : name;
}

std::string serving_dtype(const std::string& asked, const ModelConfig& model) {
  if (asked == "bf16" || asked == "fp16") return asked;
  if (asked != "auto") {
    fail(KILN_INVALID_ARGUMENT, "dtype (--dtype) is {:?}; give bf16, fp16 or auto", asked);
  }
  const ModelConfig::Names names = {"dtype", "torch_dtype"};
  std::string stored = dtype_name(model.text(names).value_or("bf16"));
  if (stored == "bf16" || stored == "fp16") return stored;
  // Engines serve float32 checkpoints in BF16.
  if (stored == "float32") return "bf16";
  fail(KILN_UNSUPPORTED, "Kiln does not serve the model's {}; pass --dtype bf16 or --dtype fp16",
       model.quote(names));
}

std::string cache_dtype(const std::string& asked, const std::string& dtype,
                        const ModelConfig& model) {
  if (asked == dtype || asked == "fp8_e4m3" || asked == "fp8_e5m2") return asked;
  if (asked != "auto") {
    fail(KILN_INVALID_ARGUMENT,
         "kv_dtype (--kv-dtype) is {:?}; give {} (the dtype served), fp8_e4m3, fp8_e5m2 or auto",
         asked, dtype);
  }
  const Json* quantization = model.find({"quantization_config"});
  if (quantization == nullptr || !quantization->is_object()) return dtype;
  // As compressed-tensors and NVIDIA's checkpoints state it.
  for (const char* field : {"kv_cache_scheme", "kv_cache_quant_algo"}) {
    const Json format = quantization->value(field, Json());
    if (format.is_null()) continue;
    if (format == "FP8" || (format.is_object() && format.value("num_bits", Json()) == 8 &&
                            format.value("type", Json()) == "float")) {
      return "fp8_e4m3";
    }
    fail(KILN_UNSUPPORTED, "the model's \"{}\" is {:.120}, which is not FP8: pass --kv-dtype",
         field, format.dump(-1, ' ', true));
  }
  return dtype;
}

}  // namespace

ModelOptions ModelOptions::over(const ModelOptions& defaults) const {
  const auto first = [](const auto& own, const auto& other) { return own ? own : other; };
  return {
      .tensor_parallel = first(tensor_parallel, defaults.tensor_parallel),
      .expert_parallel = first(expert_parallel, defaults.expert_parallel),
      .page_size = first(page_size, defaults.page_size),
      .dtype = first(dtype, defaults.dtype),
      .kv_dtype = first(kv_dtype, defaults.kv_dtype),
      .batch_invariant = first(batch_invariant, defaults.batch_invariant),
      .separate_shared_experts = first(separate_shared_experts, defaults.separate_shared_experts),
      .gemm = first(gemm, defaults.gemm)};
}

ServingSettings resolve_options(const ModelOptions& options, const ModelConfig& model) {
  const int tp = in_range("tp (--tp)", options.tensor_parallel.value_or(1), 1, kMaxRanks);
  const int ep = in_range("ep (--ep)", options.expert_parallel.value_or(1), 1, kMaxRanks);
  if (tp % ep != 0 && ep % tp != 0) {
    fail(KILN_INVALID_ARGUMENT, "tp is {} and ep is {}; make one a multiple of the other", tp, ep);
  }
  const int usual_page_size =
      model.find({"kv_lora_rank", "compressed_attention"}) != nullptr ? 64 : 16;
  const std::string dtype = serving_dtype(dtype_name(options.dtype.value_or("auto")), model);
  return {.tensor_parallel = tp,
          .expert_parallel = ep,
          .page_size = in_range("page_size (--page-size)",
                                options.page_size.value_or(usual_page_size), 0, kMaxPageSize),
          .dtype = dtype,
          .kv_dtype = cache_dtype(dtype_name(options.kv_dtype.value_or("auto")), dtype, model),
          .batch_invariant = options.batch_invariant.value_or(false),
          .separate_shared_experts = options.separate_shared_experts.value_or(false),
          .gemm = options.gemm.value_or(false)};
}

}  // namespace kiln
