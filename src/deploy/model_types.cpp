#include "deploy/model_types.h"

#include <algorithm>
#include <cctype>
#include <string>
#include <string_view>

namespace kiln {
namespace {

// Each row is some model types and what their transformers classes assume or hard-code. A type may
// be in several rows. Facts that no config spells have names of Kiln's own, which a config may use
// too: attention_sinks, swa_kv_head_factor, gated_experts, interleaved_experts, expert_bias,
// transposed_experts.
constexpr std::string_view kRows = R"([
  [["cohere", "cohere2", "cohere2_moe", "codegen", "ernie4_5", "ernie4_5_moe", "glm", "glm4",
    "glm4v", "gptj", "helium", "llama4"], {"rope_interleave": true, "rope_theta": 1e4}],
  [["gemma", "gemma2", "gemma3", "gemma3n", "gemma4", "llama", "mistral", "mixtral", "qwen2",
    "qwen3"], {"rope_theta": 1e4}],
  [["glm", "glm4", "glm4_moe", "glm4v_moe"], {"partial_rotary_factor": 0.5}],
  [["qwen3_next", "qwen3_5", "qwen3_5_moe"],
   {"partial_rotary_factor": 0.25, "head_dim": 256, "full_attention_interval": 4}],
  [["glm5_next"], {"linear_lower_bound": -5}],
  [["olmo_hybrid"], {"linear_allow_neg_eigval": true}],
  [["bloom", "mpt"], {"alibi": true}],
  [["minicpm3"], {"v_head_dim": 64}],
  [["falcon", "gpt_bigcode"], {"multi_query": true}],
  [["ernie4_5", "glm", "glm4", "llama4", "minimax_m2", "qwen3"], {"head_dim": 128}],
  [["gemma", "gemma2", "gemma3", "gemma3n", "gemma4", "vaultgemma"], {"head_dim": 256}],

  [["qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"], {"use_sliding_window": false}],
  [["qwen2", "qwen3"], {"max_window_layers": 28}],
  [["qwen2_moe"], {"sliding_window_pattern": 2}],
  [["qwen3_moe"], {"sliding_window_pattern": 0}],
  [["mistral"], {"sliding_window": 4096}],
  [["cohere2", "cohere2_moe", "exaone4", "exaone_moe", "olmo3"],
   {"sliding_window": 4096, "sliding_window_pattern": 4}],
  [["gemma2", "vaultgemma"], {"sliding_window": 4096, "sliding_window_pattern": 2,
                              "attn_logit_softcapping": 50, "query_pre_attn_scalar": 256}],
  [["gemma3"], {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096,
                "sliding_window_pattern": 6, "query_pre_attn_scalar": 256}],
  [["gemma3n"], {"sliding_window": 512, "sliding_window_pattern": 5}],
  [["gemma4"], {"sliding_window": 512, "sliding_window_pattern": 6, "global_head_dim": 512,
                "attention_k_eq_v": false, "attention_multiplier": 1}],
  [["mimo_v2_flash"], {"add_swa_attention_sink_bias": true, "swa_kv_head_factor": 2}],
  [["gpt_oss", "granite_swa", "granitemoe_swa", "hy_v4"], {"attention_sinks": true}],
  [["deepseek_v4"],
   {"compressed_attention": true, "num_attention_heads": 64, "head_dim": 512, "index_topk": 512,
    "qk_rope_head_dim": 64, "sliding_window": 128, "max_position_embeddings": 1048576}],

  [["dbrx", "ernie4_5_moe", "gemma4", "gpt_oss", "granitemoe", "granitemoe_swa",
    "granitemoehybrid", "granitemoeshared", "hunyuan_v1_moe", "minimax", "mistral4", "mixtral",
    "qwen3_5_moe", "qwen3_next", "qwen3_vl_moe"],
   {"scoring_func": "softmax", "norm_topk_prob": true}],
  [["deepseek_v2", "jamba", "olmoe", "qwen2_moe", "qwen3_moe"],
   {"scoring_func": "softmax", "norm_topk_prob": false}],
  [["bailing_hybrid", "deepseek_v3", "deepseek_v32", "exaone_moe", "glm4_moe", "glm4_moe_lite",
    "glm4v_moe", "glm_moe_dsa", "kimi_linear", "lfm2_moe", "minimax_m2", "minimax_m3",
    "minimax_m3_vl", "nemotron_h", "solar_open", "step3p7"],
   {"scoring_func": "sigmoid", "norm_topk_prob": true}],
  [["dots1", "kolibri1", "llama4"], {"scoring_func": "sigmoid", "norm_topk_prob": false}],
  [["deepseek_v3", "deepseek_v32"],
   {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "n_shared_experts": 1}],
  [["deepseek_v2"], {"topk_method": "greedy"}],
  [["phimoe"], {"scoring_func": "sparsemixer"}],
  [["nemotron_h"], {"mlp_hidden_act": "relu2", "gated_experts": false}],
  [["gpt_oss"], {"head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2,
                 "mlp_hidden_act": "swigluoai", "interleaved_experts": true, "expert_bias": true}],
  [["llama4"], {"attention_chunk_size": 8192, "n_shared_experts": 1,
                "moe_apply_router_weight_on_input": true}],
  [["gpt_oss", "llama4", "qwen3_vl_moe"], {"transposed_experts": true}]
])";

// "llama4_text" and "Llama4ForCausalLM" are both "llama4".
std::string class_stem(std::string_view name) {
  name = name.substr(0, name.rfind("For"));
  if (name.ends_with("_text")) name.remove_suffix(5);
  std::string stem;
  for (const unsigned char c : name) {
    if (c != '_') stem += static_cast<char>(std::tolower(c));
  }
  return stem;
}

Json fields_of_class(const Json& name) {
  static const Json rows = Json::parse(kRows);
  Json fields = Json::object();
  if (!name.is_string()) return fields;
  const std::string stem = class_stem(name.get_ref<const std::string&>());
  const auto is_named = [&](const Json& type) {
    return class_stem(type.get<std::string>()) == stem;
  };
  for (const Json& row : rows) {
    if (std::any_of(row[0].begin(), row[0].end(), is_named)) fields.update(row[1]);
  }
  return fields;
}

}  // namespace

Json implied_fields(const Json& config) {
  Json fields = fields_of_class(config.value("model_type", Json()));
  const auto classes = config.find("architectures");
  if (fields.empty() && classes != config.end() && classes->is_array() && !classes->empty()) {
    return fields_of_class(classes->front());
  }
  return fields;
}

}  // namespace kiln
