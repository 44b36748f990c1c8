#include "deploy/gemm_layers.h"

#include <algorithm>

#include "deploy/gpu_share.h"
#include "deploy/moe_layer.h"
#include "ops/resources.h"
#include "support/error.h"

namespace kiln {
namespace {

using Divide = std::function<std::vector<Json>(int ranks)>;

// What one model's projections have in common.
struct Projections {
  std::string dtype;
  std::string weights;
  std::int64_t hidden;

  [[nodiscard]] Json of(std::int64_t inputs, std::int64_t outputs,
                        const Json& fields = Json::object()) const {
    Json descriptor = {{"op", "gemm"},
                       {"dtype", dtype},
                       {"weights", weights},
                       {"inputs", inputs},
                       {"outputs", outputs}};
    descriptor.update(fields);
    return descriptor;
  }

  // Checkpoints leave routers and the head unquantised.
  [[nodiscard]] Projections unquantized() const { return {dtype, dtype, hidden}; }
};

std::string weight_format(const ModelConfig& model, const ServingSettings& settings,
                          ModelLayers& found) {
  const Json* config = model.find({"quantization_config"});
  if (config == nullptr || !config->is_object() || config->empty()) return settings.dtype;
  const Json method = config->value("quant_method", Json());
  if (method == "fp8" && config->value("weight_block_size", Json()) == Json{128, 128}) {
    return "fp8_block128";
  }
  // MXFP4 checkpoints quantise only their experts.
  if (method != "mxfp4") {
    found.unserved.emplace_back(
        "any dense projections that are quantised other than in FP8 blocks (quantization_config)");
  }
  return settings.dtype;
}

Divide grouped_attention(const ModelConfig& model, const Projections& all, const Json& attention) {
  const std::string type = model.text({"model_type"}).value_or("");
  const bool out_bias = model.flag({"attention_bias"}).value_or(false);
  const bool in_bias = model.flag({"qkv_bias"}).value_or(out_bias || type.starts_with("qwen2"));
  // The gate's rows are stacked with the queries'.
  const bool gated = model.flag({"attn_output_gate"}).value_or(type == "qwen3_next");
  return [=](int ranks) -> std::vector<Json> {
    const std::int64_t q_heads = divide_among(attention.at("q_heads"), "q_heads", ranks);
    const std::int64_t kv_heads = divide_or_replicate(attention.at("kv_heads"), "kv_heads", ranks);
    const std::int64_t head_dim = attention.at("head_dim");
    const std::int64_t value_dim = attention.at("value_dim");
    const std::int64_t stacked =
        (gated ? 2 : 1) * q_heads * head_dim + kv_heads * (head_dim + value_dim);
    return {all.of(all.hidden, stacked, {{"bias", in_bias}}),
            all.of(q_heads * value_dim, all.hidden, {{"bias", out_bias}})};
  };
}

Divide latent_attention(const ModelConfig& model, const Projections& all, const Json& mla) {
  const std::int64_t q_rank = model.count({"q_lora_rank"}).value_or(0);
  const std::int64_t key_dim = model.size({"qk_nope_head_dim"});
  const std::int64_t value_dim = model.size({"v_head_dim"});
  return [=](int ranks) -> std::vector<Json> {
    const std::int64_t heads = divide_among(mla.at("q_heads"), "q_heads", ranks);
    const std::int64_t latent_dim = mla.at("latent_dim");
    const std::int64_t rope_dim = mla.at("rope_dim");
    return {all.of(all.hidden, q_rank + latent_dim + rope_dim),
            all.of(q_rank > 0 ? q_rank : all.hidden, heads * (key_dim + rope_dim)),
            all.of(latent_dim, heads * (key_dim + value_dim)),
            all.of(heads * value_dim, all.hidden)};
  };
}

Divide mlp(const ModelConfig& model, const Projections& all, std::int64_t width) {
  Json up_fields = mlp_activation(model);
  const bool bias = model.flag({"mlp_bias"}).value_or(false);
  up_fields["bias"] = bias;
  return [=](int ranks) -> std::vector<Json> {
    if (width % ranks != 0) {
      fail(KILN_INVALID_ARGUMENT, "intermediate {} does not divide evenly", width);
    }
    return {all.of(all.hidden, width / ranks, up_fields),
            all.of(width / ranks, all.hidden, {{"bias", bias}})};
  };
}

// Every GPU holds them whole. A router's rows are padded to a multiple of 8.
Divide router(const Projections& all, const ExpertSizes& sizes, bool bias) {
  const Projections plain = all.unquantized();
  const auto experts = round_up<std::int64_t>(sizes.experts, 8);
  return [=](int /*ranks*/) -> std::vector<Json> {
    if (sizes.latent == 0) {
      return {plain.of(all.hidden, experts, {{"out_dtype", "fp32"}, {"bias", bias}})};
    }
    return {plain.of(all.hidden, sizes.latent, {{"router_outputs", experts}}),
            all.of(sizes.latent, all.hidden)};
  };
}

// Engines pad the vocabulary to a multiple of 64 before they divide it.
Divide head(const Projections& all, std::int64_t vocabulary) {
  return [=](int ranks) -> std::vector<Json> {
    const auto share = ceil_div<std::int64_t>(round_up<std::int64_t>(vocabulary, 64), ranks);
    return {all.unquantized().of(all.hidden, round_up<std::int64_t>(share, 8))};
  };
}

// `read` may throw KILN_UNSUPPORTED.
void add(const std::string& name, ModelLayers& found, const std::function<Divide()>& read) {
  try {
    found.layers.push_back({.name = name, .divide = read()});
  } catch (const Error& error) {
    if (error.status() != KILN_UNSUPPORTED) throw;
    found.unserved.push_back(fmt::format("{}: {}", name, error.what()));
  }
}

// Returns whether an MoE layer runs the shared experts.
bool add_around(const std::vector<Layer>& layers, const ModelConfig& model, const Projections& all,
                ModelLayers& found) {
  const bool latent = model.find({"kv_lora_rank"}) != nullptr;
  const bool compressed = model.find({"compressed_attention"}) != nullptr;
  bool fuses_shared = false;
  for (const Layer& layer : layers) {
    const Json first = layer.operations.empty() ? Json::object() : layer.operations.front();
    const std::string op = first.value("op", "");
    const std::string name = "projections of the " + layer.name;
    fuses_shared |= first.value("shared_experts", 0) > 0;
    if (op == "attention" && !latent) {
      add(name, found, [&] { return grouped_attention(model, all, first); });
    } else if (op == "mla" && !compressed) {
      add(name, found, [&] { return latent_attention(model, all, first); });
    } else if (layer.divide || op == "mla" || op == "indexer") {
      found.unserved.push_back(name + ": list them as [[op]] in a deployment file");
    }
  }
  return fuses_shared;
}

}  // namespace

void add_gemm_layers(const ModelConfig& model, const ServingSettings& settings,
                     ModelLayers& found) {
  if (!settings.gemm) return;
  const Projections all{settings.dtype, weight_format(model, settings, found),
                        model.size({"hidden_size", "d_model", "n_embd", "n_embed"})};
  const bool fuses_shared = add_around(std::vector(found.layers), model, all, found);

  ExpertSizes sizes;
  add("routers", found, [&]() -> Divide {
    sizes = expert_sizes(model);
    if (sizes.experts == 0) return nullptr;
    return router(all, sizes, model.flag({"expert_bias"}).value_or(false));
  });
  if (sizes.shared_width > 0 && !fuses_shared) {
    add("shared experts' projections", found, [&] { return mlp(model, all, sizes.shared_width); });
  }
  const ModelConfig::Names widths = {"intermediate_size_mlp", "intermediate_size",
                                     "ffn_hidden_size"};
  if (sizes.has_dense_layers && model.find(widths) != nullptr) {
    add("dense MLPs", found, [&] { return mlp(model, all, model.size(widths)); });
  }
  if (model.find({"vocab_size"}) != nullptr) {
    add("language-model head", found, [&] { return head(all, model.size({"vocab_size"})); });
  }
}

}  // namespace kiln
