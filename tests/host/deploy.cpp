#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <fstream>
#include <vector>

#include "deploy/model_plan.h"
#include "tests/support/scratch_folder.h"

namespace kiln {
namespace {

using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::EndsWith;

const Json kDense = Json::parse(R"({"hidden_size": 4096, "num_attention_heads": 32,
  "num_key_value_heads": 4, "num_hidden_layers": 8, "intermediate_size": 6144})");

const Json kSparse = [] {
  Json model = kDense;
  model.update(Json::parse(R"({"num_experts": 128, "num_experts_per_tok": 8,
    "moe_intermediate_size": 768, "norm_topk_prob": true, "hidden_act": "silu"})"));
  return model;
}();

const Json kLatent = Json::parse(R"({"hidden_size": 7168, "num_attention_heads": 128,
  "num_key_value_heads": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128,
  "v_head_dim": 128})");

ModelPlan plan(Json model, const std::string& changes, const ModelOptions& options = {}) {
  model.update(Json::parse(changes));
  return plan_model(ModelConfig(model), options);
}

std::vector<Json> layers(const Json& model, const std::string& changes,
                         const ModelOptions& options = {}) {
  return plan(model, changes, options).descriptors;
}

// One field of each descriptor of a family.
Json column(const std::vector<Json>& descriptors, const char* op, const char* field) {
  Json values = Json::array();
  for (const Json& descriptor : descriptors) {
    if (descriptor.at("op") == op) values.push_back(descriptor.at(field));
  }
  return values;
}

void check_fields(const Json& descriptor, const char* expected) {
  Json changed = descriptor;
  changed.update(Json::parse(expected));
  CHECK(descriptor == changed);
}

std::vector<int> windows(const std::string& changes) {
  return column(layers(kDense, changes), "attention", "window");
}

TEST_CASE("a stated head_dim wins, and a null or absent one is the quotient", "[deploy]") {
  CHECK(layers(kDense, R"({"head_dim": 64})").at(0)["head_dim"] == 64);
  CHECK(layers(kDense, R"({"head_dim": null})").at(0)["head_dim"] == 128);
  CHECK(layers(kDense, "{}").at(0)["head_dim"] == 128);
  CHECK(layers(kDense, R"({"num_key_value_heads": null})").at(0)["kv_heads"] == 32);
}

TEST_CASE("Falcon, StarCoder and Bloom state their heads in their own ways", "[deploy]") {
  const auto attention = [](const char* changes) {
    return layers({{"hidden_size", 4096}, {"n_head", 64}}, changes).at(0);
  };
  CHECK(attention(R"({"multi_query": true, "num_kv_heads": 64})")["kv_heads"] == 1);
  CHECK(attention(R"({"model_type": "falcon"})")["kv_heads"] == 1);
  CHECK(attention(R"({"model_type": "falcon", "multi_query": false})")["kv_heads"] == 64);
  CHECK(attention(R"({"multi_query": true, "new_decoder_architecture": true,
    "num_kv_heads": 8})")["kv_heads"] == 8);
  CHECK(attention(R"({"model_type": "gpt_bigcode"})")["kv_heads"] == 1);
  const Json bloom = attention(R"({"model_type": "bloom", "hidden_size": null, "n_embed": 8192})");
  CHECK(bloom["alibi"] == true);
  CHECK(bloom["head_dim"] == 128);
}

TEST_CASE("the dtype comes from either field, unless an option overrides it", "[deploy]") {
  CHECK(layers(kDense, R"({"torch_dtype": "float16"})").at(0)["dtype"] == "fp16");
  CHECK(layers(kSparse, R"({"dtype": "float16"})").at(1)["weights"] == "fp16");
  CHECK(layers(kDense, R"({"dtype": "float32"})").at(0)["dtype"] == "bf16");
  CHECK(layers(kDense, R"({"dtype": "float16"})", {.dtype = "bf16"}).at(0)["dtype"] == "bf16");
}

TEST_CASE("a multimodal file's language model is under text_config", "[deploy]") {
  const Json file = {{"text_config", kDense}, {"torch_dtype", "float16"}, {"hidden_size", 1152}};
  const Json layer = layers(file, "{}").at(0);
  CHECK(layer["head_dim"] == 128);
  CHECK(layer["dtype"] == "fp16");
}

TEST_CASE("each kind of window gets its own operation", "[deploy]") {
  CHECK(windows(R"({"sliding_window": 512, "use_sliding_window": false})") == std::vector{0});
  CHECK(windows(R"({"sliding_window": 512})") == std::vector{512});
  CHECK(windows(R"({"sliding_window": 512, "max_window_layers": 8})") == std::vector{0});
  CHECK(windows(R"({"sliding_window": 512, "max_window_layers": 4})") == std::vector{0, 512});
  CHECK(windows(R"({"sliding_window": 512, "layer_types": ["full_attention"]})") == std::vector{0});
  CHECK(windows(R"({"sliding_window": 512,
    "layer_types": ["sliding_attention", "full_attention"]})") == std::vector{0, 512});
  CHECK(windows(R"({"model_type": "gemma3_text", "head_dim": 128})") == std::vector{0, 4096});
}

TEST_CASE("caps, sinks, slopes, chunks and second head sizes reach the descriptors", "[deploy]") {
  const auto attention = [](const char* changes, const char* field) {
    return column(layers(kDense, changes), "attention", field);
  };
  CHECK(attention(R"({"model_type": "gemma2"})", "soft_cap") == Json{50, 50});
  CHECK(attention(R"({"model_type": "gemma2"})", "head_dim") == Json{256, 256});
  CHECK(attention(R"({"model_type": "gpt_oss"})", "sinks") == Json{true, true});
  CHECK(attention(R"({"model_type": "gpt_oss"})", "window") == Json{0, 128});
  CHECK(attention(R"({"alibi": true})", "alibi") == Json::array({true}));
  CHECK(attention(R"({"model_type": "llama4_text"})", "chunk") == Json{0, 8192});
  CHECK(attention(R"({"attention_chunk_size": 64, "layer_types": ["chunked_attention"]})",
                  "chunk") == Json::array({64}));

  const char* two_shapes = R"({"head_dim": 256, "global_head_dim": 512, "sliding_window": 512,
    "num_global_key_value_heads": 2, "layer_types": ["sliding_attention", "full_attention"]})";
  CHECK(attention(two_shapes, "head_dim") == Json{512, 256});
  CHECK(attention(two_shapes, "kv_heads") == Json{2, 4});
  CHECK(column(layers(kDense, two_shapes), "append", "head_dim") == Json{512, 256});
}

TEST_CASE("the cache's dtype comes from the checkpoint, unless an option overrides it",
          "[deploy]") {
  const char* scheme =
      R"({"quantization_config": {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}})";
  const char* algorithm = R"({"quantization_config": {"kv_cache_quant_algo": "FP8"}})";
  for (const char* changes : {scheme, algorithm}) {
    for (const Json& layer : layers(kDense, changes)) CHECK(layer["kv_dtype"] == "fp8_e4m3");
  }
  CHECK(layers(kDense, scheme, {.kv_dtype = "bf16"}) == layers(kDense, "{}"));
  CHECK(layers(kDense, "{}", {.kv_dtype = "fp8_e5m2"}).at(0)["kv_dtype"] == "fp8_e5m2");
}

TEST_CASE("append is listed plain, and with the model's rotation if it can fuse it", "[deploy]") {
  const auto appends = [](const char* changes, const char* field) {
    return column(layers(kDense, changes), "append", field);
  };
  CHECK(appends("{}", "rope_dim") == Json::array({0}));
  CHECK(appends(R"({"rope_theta": 1e4, "model_type": "gemma2"})", "rope_dim") == Json{0, 256});
  CHECK(appends(R"({"rope_parameters": {"partial_rotary_factor": 0.25}})", "rope_dim") ==
        Json{0, 32});
  CHECK(appends(R"({"rotary_pct": 0.25, "head_dim": 96})", "rope_dim") == Json::array({0}));
  CHECK(appends(R"({"rope_theta": 1e4, "model_type": "glm4"})", "rope_interleaved") ==
        Json{false, true});
}

TEST_CASE("latent attention gets decode, both prefills, merge and append", "[deploy]") {
  const std::vector<Json> all = layers(kLatent, "{}", {.tensor_parallel = 8, .page_size = 64});
  CHECK(column(all, "mla", "q_heads") == Json::array({16}));
  CHECK(column(all, "mla", "page_size") == Json::array({64}));
  CHECK(column(all, "attention", "causal") == Json{true, false});
  CHECK(column(all, "attention", "kv_heads") == Json{16, 16});
  CHECK(column(all, "attention", "head_dim") == Json{192, 192});
  CHECK(column(all, "attention", "value_dim") == Json{128, 128});
  CHECK(column(all, "attention", "page_size") == Json{0, 0});
  CHECK(column(all, "merge", "q_heads") == Json::array({16}));
  CHECK(column(all, "append", "value_dim") == Json{512, 512});
  CHECK(column(all, "append", "rope_dim") == Json{0, 64});

  const auto sparse = layers(kLatent, R"({"index_topk": 2048})", {.kv_dtype = "fp8_e4m3"});
  CHECK(column(sparse, "mla", "top_k") == Json::array({2048}));
  CHECK(column(sparse, "mla", "kv_scales") == Json::array({"group"}));
  CHECK(column(sparse, "append", "kv_scales").at(0) == "group");
  CHECK(column(sparse, "attention", "kv_dtype").at(0) == "bf16");
}

TEST_CASE("experts are read under each of their names", "[deploy]") {
  const Json mixtral = layers(kDense, R"({"model_type": "mixtral", "num_local_experts": 8,
    "num_experts_per_tok": 2})")
                           .at(1);
  CHECK(mixtral["experts"] == 8);
  CHECK(mixtral["intermediate"] == 6144);
  CHECK(mixtral["renormalize"] == true);
  CHECK(layers(kSparse, R"({"norm_topk_prob": false})").at(1)["renormalize"] == false);
  CHECK(layers(kSparse, R"({"num_experts": null, "n_routed_experts": 64,
    "scoring_func": "softmax"})")
            .at(1)["experts"] == 64);
}

TEST_CASE("DeepSeek-V3's routing and FP8 blocks reach its descriptor, and survive sharding",
          "[deploy]") {
  const char* deepseek = R"({"model_type": "deepseek_v3", "n_group": 8, "topk_group": 4,
    "topk_method": "noaux_tc", "routed_scaling_factor": 2.5, "n_shared_experts": 1,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})";
  check_fields(layers(kSparse, deepseek, {.tensor_parallel = 2}).at(1),
               R"({"scoring": "sigmoid", "groups": 8, "top_groups": 4, "routed_scale": 2.5,
                   "shared_experts": 1, "weights": "fp8_block128", "intermediate_block": 128})");
  check_fields(layers(kSparse, deepseek, {.tensor_parallel = 4}).at(1),
               R"({"intermediate": 192, "intermediate_block": 64})");
  CHECK(layers(kSparse, deepseek, {.separate_shared_experts = true}).at(1)["shared_experts"] == 0);
  CHECK_THROWS_WITH(layers(kSparse, deepseek, {.tensor_parallel = 8}),
                    EndsWith("Sizes that work: 1, 2, 4"));
}

TEST_CASE("gpt-oss gets padded MXFP4 shards and a repack for each projection", "[deploy]") {
  const std::vector<Json> all = layers(kDense, R"({"model_type": "gpt_oss", "num_local_experts": 32,
    "experts_per_token": 4, "intermediate_size": 2880, "swiglu_limit": 7.0,
    "quantization_config": {"quant_method": "mxfp4"}})",
                                       {.tensor_parallel = 4});
  check_fields(all.at(2), R"({"weights": "mxfp4", "intermediate": 736, "bias": true, "clamp": 7,
    "activation": "clamped_swiglu", "gate_up_layout": "interleaved", "renormalize": true})");
  CHECK(column(all, "repack", "inputs") == Json{4096, 736});
  CHECK(column(all, "repack", "gated") == Json{true, false});
  CHECK(column(all, "repack", "gate_up_layout").at(0) == "interleaved");
}

TEST_CASE("Llama 4 weighs its experts' input, and Qwen's wide shared expert counts as several",
          "[deploy]") {
  const std::vector<Json> llama = layers(kDense, R"({"model_type": "llama4_text",
    "num_local_experts": 16, "num_experts_per_tok": 1})");
  check_fields(llama.at(2), R"({"scoring": "sigmoid", "renormalize": false, "weight_on_input": true,
    "shared_experts": 1})");
  CHECK(column(llama, "repack", "checkpoint").at(1) == "transposed");
  CHECK(layers(kSparse, R"({"shared_expert_intermediate_size": 3072})").at(1)["shared_experts"] ==
        4);
}

TEST_CASE("each quantiser's config names its weight format and checkpoint", "[deploy]") {
  const auto [config, weights, checkpoint] = GENERATE(table<std::string, std::string, std::string>({
      {R"({"quant_method": "fp8"})", "fp8_tensor", ""},
      {R"({"quant_algo": "NVFP4"})", "nvfp4", "rows"},
      {R"({"quant_method": "gptq", "bits": 4, "group_size": 128})", "int4", "gptq"},
      {R"({"quant_method": "awq", "bits": 4, "group_size": 64})", "int4", "awq"},
      {R"({"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights":
           {"type": "float", "num_bits": 8, "strategy": "channel"}}}})",
       "fp8_channel", ""},
      {R"({"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights":
           {"type": "int", "num_bits": 4, "group_size": 32}}}})",
       "int4", "rows"},
  }));
  const std::vector<Json> all = layers(kSparse, R"({"quantization_config": )" + config + "}");
  CHECK(all.at(1)["weights"] == weights);
  CHECK(all.back().value("checkpoint", "") == checkpoint);
}

TEST_CASE("tensor parallelism divides heads and width, and replicates KV heads", "[deploy]") {
  const std::vector<Json> halves = layers(kSparse, "{}", {.tensor_parallel = 2});
  CHECK(halves.at(0)["q_heads"] == 16);
  CHECK(halves.at(0)["kv_heads"] == 2);
  CHECK(halves.at(1)["intermediate"] == 384);
  CHECK(halves.at(1)["experts"] == 128);
  const Json eighth = layers(kDense, "{}", {.tensor_parallel = 8}).at(0);
  CHECK(eighth["q_heads"] == 4);
  CHECK(eighth["kv_heads"] == 1);
  CHECK_THROWS_WITH(
      layers(kDense, R"({"num_attention_heads": 28, "head_dim": 128})", {.tensor_parallel = 8}),
      EndsWith("Sizes that work: 1, 2, 4, 28"));
}

TEST_CASE("a malformed model is refused by the field's name", "[deploy]") {
  const auto [changes, field] = GENERATE(table<std::string, std::string>({
      {R"({"kv_lora_rank": 512})", "qk_rope_head_dim"},
      {R"({"attn_logit_softcapping": "50"})", "attn_logit_softcapping"},
      {R"({"layer_types": "full_attention"})", "layer_types"},
      {R"({"layer_types": [7]})", "layer_types"},
      {R"({"num_hidden_layers": 1000000000})", "num_hidden_layers"},
      {R"({"num_key_value_heads": 5})", "num_key_value_heads"},
      {R"({"rope_parameters": 7})", "rope_parameters"},
      {R"({"quantization_config": {"kv_cache_scheme": {"num_bits": 4}}})", "kv_cache_scheme"},
      {R"({"num_attention_heads": null})", "num_attention_heads"},
      {R"({"num_key_value_heads": 0})", "num_key_value_heads"},
      {R"({"hidden_size": "4096"})", "hidden_size"},
      {R"({"hidden_size": 1e30})", "hidden_size"},
      {R"({"num_experts": -1})", "num_experts"},
  }));
  CHECK_THROWS_WITH(layers(kSparse, changes), ContainsSubstring(field));
}

TEST_CASE("an MoE layer that cannot be served is named, and attention is still planned",
          "[deploy]") {
  const auto [changes, field] = GENERATE(table<std::string, std::string>({
      {R"({"swiglu_limit": 10})", "swiglu_limit"},
      {R"({"quantization_config": {"quant_method": "bitsandbytes"}})", "quantization_config"},
      {R"({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128,
           "desc_act": true}})",
       "quantization_config"},
      {R"({"scoring_func": "sqrtsoftplus"})", "scoring_func"},
      {R"({"n_routed_experts": 128})", "n_routed_experts"},
      {R"({"norm_topk_prob": null})", "norm_topk_prob"},
      {R"({"hidden_act": "relu2"})", "hidden_act"},
      {R"({"model_type": "phimoe"})", "sparsemixer"},
      {R"({"zero_expert_num": 256})", "zero_expert_num"},
      {R"({"num_experts_per_tok": 22})", "top_k"},
      {R"({"num_experts_per_tok": [8, 4]})", "num_experts_per_tok"},
      {R"({"num_experts_per_tok": null})", "num_experts_per_tok"},
      {R"({"num_experts": null, "n_experts": 128})", "num_experts"},
  }));
  const ModelPlan deployment = plan(kSparse, changes);
  REQUIRE(deployment.unserved.size() == 1);
  CHECK_THAT(deployment.unserved[0], ContainsSubstring(field));
  CHECK(column(deployment.descriptors, "moe", "experts").empty());
  CHECK(deployment.descriptors.at(0)["op"] == "attention");
}

TEST_CASE("layers that Kiln cannot serve are named, and the others are planned", "[deploy]") {
  const auto [changes, named] = GENERATE(table<std::string, std::string>({
      {R"({"layer_types": ["full_attention", "linear_attention"]})", R"(1 "linear_attention")"},
      {R"({"layer_types": ["full_attention", "novel"]})", "novel"},
      {R"({"full_attention_interval": 4})", R"(6 "linear_attention")"},
      {R"({"linear_attn_config": {"kda_layers": [1, 2, 8]}})", R"(3 "linear_attention")"},
      {R"({"linear_num_value_heads": 32})", "linear_num_value_heads"},
      {R"({"attn_type_list": [0, 0, 1]})", R"(2 "linear_attention")"},
      {R"({"hybrid_override_pattern": "MEM*E-"})", R"(2 "state_space")"},
      {R"({"layers_block_type": ["mamba", "moe", "attention"]})", R"(1 "mamba")"},
      {R"({"attn_layer_period": 8})", R"(7 "state_space")"},
      {R"({"mamba_d_state": 128})", "mamba_d_state"},
      {R"({"cross_attention_layers": [3]})", "cross_attention"},
      {R"({"compress_ratios": [0, 4, 128], "sliding_window": 128})", "compress_ratios"},
      {R"({"use_bidirectional_attention": "vision"})", "image"},
      {R"({"sliding_window": 8, "sliding_window_pattern": 2, "swa_head_dim": 100})", "head_dim"},
      {R"({"shared_expert_intermediate_size": 512})", "shared_expert_intermediate_size"},
      {R"({"swiglu_limits": [0, 7]})", "swiglu_limits"},
  }));
  const ModelPlan planned = plan(kSparse, changes);
  REQUIRE(planned.unserved.size() == 1);
  CHECK_THAT(planned.unserved[0], ContainsSubstring(named));
  CHECK(column(planned.descriptors, "attention", "head_dim") == Json::array({128}));
  CHECK(column(planned.descriptors, "append", "head_dim") == Json::array({128}));
  CHECK(column(planned.descriptors, "moe", "shared_experts") == Json::array({0}));
}

TEST_CASE("a model that is no causal transformer gets no descriptor", "[deploy]") {
  const ModelPlan planned =
      plan(kDense,
           GENERATE(R"({"is_encoder_decoder": true})", R"({"use_bidirectional_attention": true})",
                    R"({"vocab_size": 30522, "type_vocab_size": 2, "num_key_value_heads": null})",
                    R"({"num_attention_heads": null, "state_size": 16})"));
  CHECK(planned.descriptors.empty());
  CHECK(planned.unserved.size() == 1);
}

TEST_CASE("an unknown model_type works by its fields, or by a known architecture", "[deploy]") {
  const char* unknown = R"({"model_type": "novel", "architectures": ["NovelForCausalLM"]})";
  CHECK(layers(kSparse, unknown) == layers(kSparse, "{}"));
  CHECK_THAT(plan(kSparse, unknown).notes.at(0), ContainsSubstring("softmax"));
  CHECK(layers(kSparse, R"({"model_type": "novel", "architectures": ["GptOssForCausalLM"]})") ==
        layers(kSparse, R"({"model_type": "gpt_oss"})"));
}

TEST_CASE("a stated field wins over an implied one of another name", "[deploy]") {
  const char* changes = R"({"model_type": "kimi_linear", "norm_topk_prob": null,
    "moe_router_activation_func": "softmax", "moe_renormalize": false})";
  check_fields(layers(kSparse, changes).at(1), R"({"scoring": "softmax", "renormalize": false})");
}

TEST_CASE("Gemma 4 has two shapes of head, each rotated whole", "[deploy]") {
  const std::string gemma = R"({"model_type": "gemma4_text", "num_global_key_value_heads": 2,
    "rope_parameters": {"sliding_attention": {"rope_type": "default"},
      "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},)";
  const ModelPlan tied = plan(kDense, gemma + R"("attention_k_eq_v": true})");
  CHECK(column(tied.descriptors, "attention", "kv_heads") == Json{2, 4});
  CHECK(column(tied.descriptors, "append", "rope_dim") == Json{0, 512, 0, 256});
  CHECK(tied.attention_scale == 1);
  CHECK(column(layers(kDense, gemma + R"("attention_k_eq_v": false})"), "attention", "kv_heads") ==
        Json{4, 4});
}

TEST_CASE("layers take the heads, sinks and masks that are stated for them alone", "[deploy]") {
  const auto mimo = layers(kDense, R"({"hybrid_layer_pattern": [0, 1], "sliding_window": 128,
    "attention_chunk_size": 128, "head_dim": 192, "v_head_dim": 128, "swa_num_key_value_heads": 8,
    "add_swa_attention_sink_bias": true, "partial_rotary_factor": 0.334})");
  check_fields(mimo.at(0), R"({"kv_heads": 4, "sinks": false, "window": 0, "value_dim": 128})");
  check_fields(mimo.at(1), R"({"kv_heads": 8, "sinks": true, "window": 128, "chunk": 0})");
  CHECK(mimo.back()["rope_dim"] == 64);

  const auto attention = [](const char* changes, const char* field) {
    return column(layers(kDense, changes), "attention", field);
  };
  CHECK(attention(R"({"per_layer_config": {"03": {"head_dim": 64}}})", "head_dim") ==
        Json{128, 64});
  CHECK(attention(R"({"block_configs": [{"attention": {"no_op": true}},
    {"attention": {"n_heads_in_group": 4}}]})",
                  "kv_heads") == Json::array({8}));
  CHECK(attention(R"({"sparse_attention_config": {"sparse_attention_freq": [0, 1],
    "sparse_block_size": 128}})",
                  "sparse_block") == Json{0, 128});
  CHECK(attention(R"({"attention_chunk_size": 64, "no_rope_layers": [1, 1]})", "chunk") ==
        Json::array({64}));
  CHECK(windows(R"({"sliding_window": 64, "sliding_window_pattern": "LLLG"})") ==
        std::vector{0, 64});
}

TEST_CASE("MLA takes pages of 64, YaRN's scale, and no rotation under mla_use_nope", "[deploy]") {
  const ModelPlan planned =
      plan(kLatent, R"({"rope_scaling": {"factor": 40, "mscale_all_dim": 1.0}})");
  CHECK(planned.descriptors.at(0)["page_size"] == 64);
  CHECK(std::abs(planned.attention_scale.value() - 0.1352337788608801) < 1e-12);
  CHECK(column(layers(kLatent, R"({"mla_use_nope": true})"), "append", "rope_dim") ==
        Json::array({0}));
}

TEST_CASE("expert parallelism divides the experts, and leaves the rest to their width",
          "[deploy]") {
  const auto moe = [](int tp, int ep, const char* field) {
    return column(layers(kSparse, "{}", {.tensor_parallel = tp, .expert_parallel = ep}), "moe",
                  field);
  };
  CHECK(moe(8, 8, "local_experts") == Json::array({16}));
  CHECK(moe(8, 8, "experts") == Json::array({128}));
  CHECK(moe(8, 8, "intermediate") == Json::array({768}));
  CHECK(moe(8, 2, "intermediate") == Json::array({192}));
  CHECK(moe(1, 6, "local_experts") == Json{22, 21});
  CHECK_THROWS_WITH(moe(4, 6, "experts"), ContainsSubstring("multiple"));
  CHECK_THROWS_WITH(moe(1, 256, "experts"), ContainsSubstring("128 experts"));
}

TEST_CASE("a model whose layers are all dense gets no MoE", "[deploy]") {
  const char* changes = GENERATE(
      R"({"first_k_dense_replace": 8})", R"({"mlp_only_layers": [0, 1, 2, 3, 4, 5, 6, 7]})",
      R"({"decoder_sparse_step": 9})", R"({"moe_layer_freq": [0, 0, 0, 0, 0, 0, 0, 0]})",
      R"({"enable_moe_block": false})", R"({"num_experts": 0})");
  CHECK(layers(kSparse, changes) == layers(kDense, "{}"));
}

TEST_CASE("a quantiser's exceptions decide which experts stay 16-bit", "[deploy]") {
  const auto [ignored, weights, shared] = GENERATE(table<std::string, std::string, int>({
      {"model.layers.3.mlp.gate", R"(["nvfp4"])", 1},
      {"model.layers.3.mlp.shared_expert_gate", R"(["nvfp4"])", 1},
      {"model.layers.0.*", R"(["nvfp4"])", 1},  // dense
      {"model.layers.8*", R"(["nvfp4"])", 1},   // past the last
      {"model.layers.3*", R"(["nvfp4", "bf16"])", 1},
      {"model.layers.3.mlp.experts.0.up_proj", R"(["nvfp4", "bf16"])", 1},
      {"re:.*experts.*", R"(["bf16"])", 1},
      {"re:.*shared_experts.*", R"(["nvfp4"])", 0},
  }));
  const Json changes = {
      {"first_k_dense_replace", 1},
      {"n_shared_experts", 1},
      {"quantization_config", {{"quant_algo", "NVFP4"}, {"ignore", Json::array({ignored})}}}};
  const ModelPlan planned = plan(kSparse, changes.dump());
  CHECK(column(planned.descriptors, "moe", "weights") == Json::parse(weights));
  CHECK(planned.descriptors.at(1)["shared_experts"] == shared);
  CHECK(planned.unserved.empty() == (shared == 1));
}

TEST_CASE("a mixed checkpoint's experts take the format that is listed for them", "[deploy]") {
  const char* changes = GENERATE(
      R"({"quantization_config": {"quant_algo": "MIXED_PRECISION", "quantized_layers": {
        "layers.1.self_attn.q_proj": {"quant_algo": "FP8"},
        "layers.1.mlp.experts": {"quant_algo": "NVFP4"}}}})",
      R"({"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {
        "a": {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "tensor"}},
        "b": {"targets": ["re:.*experts.*"], "weights": {"num_bits": 4, "group_size": 16}}}}})");
  CHECK(column(layers(kSparse, changes), "moe", "weights") == Json::array({"nvfp4"}));
}

TEST_CASE("each kind of DeepSeek-V4's layers gets MLA with its ends", "[deploy]") {
  const Json model = Json::parse(R"({"model_type": "deepseek_v4", "hidden_size": 7168,
    "num_attention_heads": 128, "num_key_value_heads": 1, "head_dim": 512, "index_topk": 1024,
    "max_position_embeddings": 65600})");
  const ModelPlan planned =
      plan(model, GENERATE(R"({"compress_ratios": [128, 4, 128, 4, 0]})", R"({"layer_types": [
          "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]})"),
           {.tensor_parallel = 4, .kv_dtype = "fp8_e4m3"});
  CHECK(planned.unserved.empty());
  CHECK(planned.attention_scale == 1 / std::sqrt(512));
  CHECK(column(planned.descriptors, "mla", "top_k") == Json{1024, 1024, 513, 513, 128, 128});
  check_fields(planned.descriptors.at(1), R"({"q_heads": 32, "latent_dim": 448, "page_size": 64,
    "extra_top_k": 128, "top_k_lens": true, "sinks": true, "q_norm": true, "rotate_q": true,
    "unrotate_out": true, "out_dtype": "fp8_e4m3", "kv_scales": "group"})");
  CHECK_FALSE(planned.descriptors.at(4).contains("extra_top_k"));
  CHECK(column(planned.descriptors, "append", "value_dim") == Json{448, 448});

  CHECK_THAT(plan(model, R"({"compress_ratios": [4, 2]})").unserved.at(0),
             ContainsSubstring("compress_ratios of 2"));
  CHECK_THAT(plan(model, R"({"head_dim": 256})").unserved.at(0), ContainsSubstring("latent_dim"));
}

TEST_CASE("Nemotron's experts are ungated, and work in its latent space", "[deploy]") {
  check_fields(layers(kSparse, R"({"model_type": "nemotron_h", "moe_latent_size": 1024})").at(1),
               R"({"activation": "relu2", "hidden": 1024, "scoring": "sigmoid"})");
}

TEST_CASE("options take vLLM's spellings, and a bad one is refused by name", "[deploy]") {
  check_fields(layers(kDense, "{}", {.dtype = "half", .kv_dtype = "fp8"}).at(0),
               R"({"dtype": "fp16", "kv_dtype": "fp8_e4m3"})");
  CHECK(layers(kDense, "{}", {.dtype = "auto", .kv_dtype = "auto"}) == layers(kDense, "{}"));
  CHECK(layers(kSparse, "{}", {.batch_invariant = true}).at(1)["batch_invariant"] == true);
  CHECK_THROWS_WITH(layers(kSparse, "{}", {.kv_dtype = "fp16"}), ContainsSubstring("--kv-dtype"));
  CHECK_THROWS_WITH(layers(kLatent, "{}", {.page_size = 0}), ContainsSubstring("--page-size"));
  CHECK_THROWS_WITH(layers(kSparse, "{}", {.dtype = "int8"}), ContainsSubstring("--dtype"));
}

TEST_CASE("quantised weights do not concern a dense model's attention", "[deploy]") {
  CHECK(layers(kDense, R"({"quantization_config": {"quant_method": "awq"}})") ==
        layers(kDense, "{}"));
}

TEST_CASE("a model's folder is read, with Python's bare Infinity and a format file beside it",
          "[deploy]") {
  const test::ScratchFolder folder;
  std::ofstream(folder.path() / "config.json")
      << R"({"limit": [0, Infinity, -Infinity, NaN], "name": "\"NaN", "num_experts": 4})";
  std::ofstream(folder.path() / "hf_quant_config.json")
      << R"({"quantization": {"quant_algo": "NVFP4"}})";
  const ModelConfig model = ModelConfig::load(folder.path());
  CHECK(model.count({"num_experts"}) == 4);
  CHECK(model.text({"name"}) == "\"NaN");
  CHECK(model.find({"quantization_config"}) != nullptr);

  Json quantized = kDense;
  quantized["quantization_config"] = {{"quant_algo", "NVFP4"}};
  std::ofstream(folder.path() / "config.json") << quantized;
  std::ofstream(folder.path() / "hf_quant_config.json")
      << R"({"quantization": {"kv_cache_quant_algo": "FP8"}})";
  CHECK(plan_model(ModelConfig::load(folder.path()), {}).descriptors.at(0)["kv_dtype"] ==
        "fp8_e4m3");
}

}  // namespace
}  // namespace kiln
