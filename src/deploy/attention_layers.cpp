#include "deploy/attention_layers.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "deploy/compressed_layers.h"
#include "deploy/indexer_layers.h"
#include "deploy/layer_types.h"
#include "deploy/recurrent_layers.h"
#include "support/error.h"

namespace kiln {
namespace {

constexpr std::size_t kMaxKinds = 64;

const ModelConfig::Names kHeads = {"num_attention_heads", "n_heads", "n_head"};

int head_dim(const ModelConfig& model, int q_heads) {
  const ModelConfig::Names names = {"head_dim", "attention_head_dim", "kv_channels"};
  if (model.find(names) != nullptr) return model.size(names);
  const int hidden = model.size({"hidden_size", "d_model", "n_embd", "n_embed"});
  if (hidden % q_heads != 0) {
    fail(KILN_INVALID_ARGUMENT,
         "the model's \"hidden_size\" {} is no multiple of its {} heads: add \"head_dim\"", hidden,
         q_heads);
  }
  return hidden / q_heads;
}

int kv_head_count(const ModelConfig& model, int q_heads) {
  // Falcon's later models leave multi_query set, and ignore it.
  if (model.flag({"multi_query"}) == true && model.flag({"new_decoder_architecture"}) != true) {
    return 1;
  }
  if (model.flag({"multi_query_attention"}) == true) return model.size({"multi_query_group_num"});
  const ModelConfig::Names names = {"num_key_value_heads", "num_kv_heads", "n_head_kv",
                                    "kv_n_heads", "num_attention_groups"};
  return model.find(names) != nullptr ? model.size(names) : q_heads;
}

// What append can rotate of a head; 0 if the engine must do it, or nothing is rotated.
int fused_rope_dim(const ModelConfig& model, std::string_view type, int dim) {
  const bool rotates = model.find({"rope_theta", "rope_parameters", "rope_scaling", "rotary_pct",
                                   "rotary_dim", "partial_rotary_factor"}) != nullptr;
  // qk_rope_head_dim counts a head's last dims, and append rotates its first.
  if (!rotates || model.flag({"alibi"}) == true || model.find({"qk_rope_head_dim"}) != nullptr) {
    return 0;
  }
  ModelConfig rope = model.section({"rope_parameters"});
  if (const std::string name(type); rope.find({name.c_str()}) != nullptr) {
    rope = rope.section({name.c_str()});
  }
  // Gemma 4's "proportional" pairs dims across the whole head, and turns some pairs by 0.
  const ModelConfig::Names share_names = {"partial_rotary_factor", "rotary_pct"};
  const double share =
      rope.text({"rope_type"}) == "proportional"
          ? 1
          : rope.number(share_names).value_or(model.number(share_names).value_or(1));
  const int stated = model.count({"rotary_dim"}).value_or(0);
  const double rope_dim = stated > 0 ? stated : std::floor(dim * share);
  return rope_dim > 0 && rope_dim <= dim && std::fmod(rope_dim, 16) == 0
             ? static_cast<int>(rope_dim)
             : 0;
}

// Engines differ in whether they rotate before they append, so both forms are listed.
std::vector<Json> appends(Json cache, int rope_dim, bool interleaved) {
  cache["op"] = "append";
  if (rope_dim == 0) return {cache};
  Json rotating = cache;
  rotating.update({{"rope_dim", rope_dim}, {"rope_interleaved", interleaved}});
  return {cache, rotating};
}

Json cache_fields(const ServingSettings& settings) {
  return {{"dtype", settings.dtype},
          {"kv_dtype", settings.kv_dtype},
          {"page_size", settings.page_size}};
}

Json mask_fields(const ModelConfig& model, std::string_view type) {
  if (type == kChunkedAttention) {
    return {{"chunk", model.count({"attention_chunk_size"}).value_or(0)}};
  }
  if (type == kBlockSparseAttention) return {{"sparse_block", sparse_block_size(model)}};
  if (type != kSlidingAttention || model.flag({"use_sliding_window"}) == false) {
    return Json::object();
  }
  return {{"window",
           model.count({"sliding_window", "sliding_window_size", "window_size"}).value_or(0)}};
}

Layer grouped_layer(const ModelConfig& model, std::string_view type,
                    const ServingSettings& settings) {
  const int q_heads = model.size(kHeads);
  const int dim = head_dim(model, q_heads);
  const int kv_heads = kv_head_count(model, q_heads);
  if (q_heads % kv_heads != 0) {
    fail(KILN_INVALID_ARGUMENT,
         "the model's {} heads are no multiple of its {} KV heads: check \"num_key_value_heads\"",
         q_heads, kv_heads);
  }
  const int value_dim = model.count({"v_head_dim"}).value_or(0);
  Json cache = cache_fields(settings);
  cache.update(
      {{"kv_heads", kv_heads}, {"head_dim", dim}, {"value_dim", value_dim > 0 ? value_dim : dim}});
  Json attention = cache;
  attention.update(mask_fields(model, type));
  attention.update({{"op", "attention"},
                    {"q_heads", q_heads},
                    {"soft_cap", model.number({"attn_logit_softcapping"}).value_or(0)},
                    {"sinks", model.flag({"attention_sinks"}).value_or(false)},
                    {"alibi", model.flag({"alibi"}).value_or(false)},
                    {"batch_invariant", settings.batch_invariant}});
  return {.name = fmt::format("{} layers", type),
          .operations = {attention},
          .companions = appends(cache, fused_rope_dim(model, type, dim),
                                model.flag({"rope_interleave"}).value_or(false))};
}

// Decode is absorbed. Prefill expands the latent into every head's keys and values, attends to the
// new tokens causally and to chunks of the context without a mask, and merges the results.
std::vector<Layer> latent_layers(const ModelConfig& model, const ServingSettings& settings) {
  const int heads = model.size(kHeads);
  const int latent_dim = model.size({"kv_lora_rank"});
  if (model.count({"qk_rope_head_dim"}) == 0) {
    fail(KILN_UNSUPPORTED, "MLA without rope columns ({})", model.quote({"qk_rope_head_dim"}));
  }
  const int rope_dim = model.size({"qk_rope_head_dim"});
  const int value_dim = model.size({"v_head_dim"});
  const int top_k = model.count({"index_topk"}).value_or(0);
  if (top_k == 0 && settings.page_size == 0) {
    fail(KILN_INVALID_ARGUMENT, "page_size (--page-size) is 0, but MLA is paged; give 1 or more");
  }
  Json cache = cache_fields(settings);
  if (top_k > 0 && settings.kv_dtype == "fp8_e4m3") cache["kv_scales"] = "group";

  Json decode = cache;
  decode.update({{"op", "mla"},
                 {"q_heads", heads},
                 {"latent_dim", latent_dim},
                 {"rope_dim", rope_dim},
                 {"top_k", top_k},
                 {"batch_invariant", settings.batch_invariant}});
  cache.update({{"kv_heads", 1}, {"head_dim", rope_dim}, {"value_dim", latent_dim}});
  const Layer absorbed{
      .name = "MLA decode",
      .operations = {decode},
      .companions = appends(cache, model.flag({"mla_use_nope"}) == true ? 0 : rope_dim,
                            model.flag({"rope_interleave"}).value_or(true))};

  Layer expanded{.name = "MLA prefill"};
  const Json output = {{"dtype", settings.dtype}, {"q_heads", heads}, {"value_dim", value_dim}};
  for (const bool causal : {true, false}) {
    expanded.operations.emplace_back(output).update(
        {{"op", "attention"},
         {"kv_heads", heads},
         {"head_dim", std::int64_t{model.size({"qk_nope_head_dim"})} + rope_dim},
         {"causal", causal},
         {"batch_invariant", settings.batch_invariant}});
  }
  expanded.companions.emplace_back(output)["op"] = "merge";
  return {absorbed, expanded};
}

std::vector<Layer> layers_of_kind(const ModelConfig& model, std::string_view type,
                                  const ServingSettings& settings) {
  if (model.find({"kv_lora_rank"}) == nullptr) return {grouped_layer(model, type, settings)};
  const Json mask = mask_fields(model, type);
  if (std::any_of(mask.begin(), mask.end(), [](const Json& size) { return size != 0; })) {
    fail(KILN_UNSUPPORTED, "MLA with a mask (kv_lora_rank, {})", mask.dump());
  }
  if (model.flag({"attention_sinks"}) == true) {
    fail(KILN_UNSUPPORTED, "MLA with sinks (kv_lora_rank)");
  }
  return latent_layers(model, settings);
}

// Why none of the model's attention is the causal kind that the other fields would suggest.
std::optional<std::string> not_a_decoder(const ModelConfig& model) {
  if (model.flag({"is_encoder_decoder"}) == true) {
    return fmt::format("an encoder and cross-attention ({})", model.quote({"is_encoder_decoder"}));
  }
  const ModelConfig::Names bidirectional = {"use_bidirectional_attention"};
  if (const Json* value = model.find(bidirectional);
      value != nullptr && *value != false && *value != "vision") {
    return fmt::format("bidirectional attention ({})", model.quote(bidirectional));
  }
  // BERT's heirs have segments, and vision encoders have channels but no vocabulary. Neither
  // counts KV heads.
  const char* sign = model.find({"vocab_size"}) != nullptr ? "type_vocab_size" : "num_channels";
  if (model.find({sign}) != nullptr && model.flag({"is_decoder"}) != true &&
      model.find({"num_key_value_heads"}) == nullptr) {
    return fmt::format("an encoder's bidirectional attention ({})", model.quote({sign}));
  }
  return std::nullopt;
}

// Layers of a type that is not attention are recurrent, or else unserved under `description`.
void add_other_layers(const ModelConfig& model, std::string_view type,
                      const std::string& description, const ServingSettings& settings,
                      ModelLayers& found) {
  try {
    if (std::optional<Layer> layer = recurrent_layer(model, type, settings)) {
      found.layers.push_back(std::move(*layer));
    } else {
      found.unserved.push_back(description);
    }
  } catch (const Error& error) {
    if (error.status() != KILN_UNSUPPORTED) throw;
    found.unserved.push_back(fmt::format("{}: {}", description, error.what()));
  }
}

// Some hybrids show their other layers only by those layers' sizes.
void add_unlisted_layers(const ModelConfig& model, const ServingSettings& settings,
                         ModelLayers& found) {
  const auto add = [&](const char* type, const char* feature, ModelConfig::Names signs) {
    if (model.find(signs) == nullptr) return;
    add_other_layers(model, type, fmt::format("{} ({})", feature, model.quote(signs)), settings,
                     found);
  };
  add("linear_attention", "linear_attention layers",
      {"linear_attn_config", "linear_num_value_heads"});
  add("state_space", "state_space layers",
      {"mamba_d_state", "ssm_state_size", "state_size", "lru_width"});
  add("conv", "conv layers", {"conv_L_cache"});
  add("block_sparse", "block-sparse layers with a fixed pattern", {"blocksparse_block_size"});
}

bool is_served(std::string_view type) {
  return type == kFullAttention || type == kSlidingAttention || type == kChunkedAttention ||
         type == kBlockSparseAttention;
}

}  // namespace

void add_attention_layers(const ModelConfig& model, const ServingSettings& settings,
                          ModelLayers& found) {
  if (const std::optional<std::string> reason = not_a_decoder(model)) {
    found.unserved.push_back(*reason);
    return;
  }
  if (has_compressed_attention(model)) {
    add_compressed_layers(model, settings, found);
    return;
  }
  const LayerTypes types = layer_types(model);
  std::map<std::string, int> other_counts;
  std::set<std::pair<std::string, Json>> kinds;  // full attention sorts before windows
  for (std::size_t i = 0; i < types.of_layer.size(); ++i) {
    const std::string& type = types.of_layer[i];
    if (is_served(type)) {
      kinds.emplace(type == kFullAttention ? "" : type,
                    layer_overrides(model, static_cast<int>(i), type));
    } else if (type != "moe" && type != "mlp") {
      ++other_counts[type];
    }
    if (kinds.size() + other_counts.size() > kMaxKinds) {
      fail(KILN_INVALID_ARGUMENT, "the model has more than {} kinds of layer; check its \"{}\"",
           kMaxKinds, model.find({"per_layer_config"}) ? "per_layer_config" : types.field);
    }
  }
  for (const auto& [type, count] : other_counts) {
    add_other_layers(
        model, type,
        fmt::format("{} {:.80} layers ({})", count, Json(type).dump(-1, ' ', true), types.field),
        settings, found);
  }
  if (other_counts.empty()) add_unlisted_layers(model, settings, found);
  // A pure state-space model has no attention to describe.
  if ((!found.unserved.empty() || !found.layers.empty()) && model.find(kHeads) == nullptr) return;

  for (const auto& [sorted_type, overrides] : kinds) {
    const std::string_view type = sorted_type.empty() ? kFullAttention : sorted_type;
    try {
      const ModelConfig own = model.with(overrides);
      for (const Layer& layer : layers_of_kind(own, type, settings)) {
        found.layers.push_back(layer);
        add_indexer_layers(own, layer.operations.front(), settings, found);
      }
    } catch (const Error& error) {
      if (error.status() != KILN_UNSUPPORTED) throw;
      found.unserved.push_back(fmt::format("{} layers: {}", type, error.what()));
    }
  }
  if (const Json* value = model.find({"use_bidirectional_attention"});
      value != nullptr && *value == "vision") {
    found.unserved.push_back(fmt::format("the bidirectional mask among an image's tokens ({})",
                                         model.quote({"use_bidirectional_attention"})));
  }
}

std::optional<double> attention_scale(const ModelConfig& model) {
  if (const std::optional<double> scalar = model.number({"query_pre_attn_scalar"})) {
    if (*scalar <= 0) {
      fail(KILN_INVALID_ARGUMENT,
           "the model's \"query_pre_attn_scalar\" is {}; it must be positive", *scalar);
    }
    return 1 / std::sqrt(*scalar);
  }
  if (has_compressed_attention(model)) return 1 / std::sqrt(model.size({"head_dim"}));
  if (model.find({"kv_lora_rank"}) == nullptr) return model.number({"attention_multiplier"});

  // MLA scales by the width of its prefill, and YaRN sharpens that.
  const double width =
      1.0 * model.size({"qk_nope_head_dim"}) + model.count({"qk_rope_head_dim"}).value_or(0);
  const ModelConfig rope = model.section({"rope_scaling", "rope_parameters"});
  const double factor = std::max(rope.number({"factor"}).value_or(1), 1.0);
  const double yarn = 1 + 0.1 * rope.number({"mscale_all_dim"}).value_or(0) * std::log(factor);
  return yarn * yarn / std::sqrt(width);
}

}  // namespace kiln
