#include "deploy/moe_layer.h"

#include <algorithm>
#include <set>

#include "deploy/expert_format.h"
#include "support/error.h"

namespace kiln {
namespace {

using Names = ModelConfig::Names;

constexpr int kMostSharedExperts = 8;

const Names kExperts = {"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"};
const Names kTopK = {"num_experts_per_tok",
                     "num_experts_per_token",
                     "experts_per_token",
                     "top_k_experts",
                     "moe_top_k",
                     "moe_topk",
                     "moe_k"};
// The experts of a latent MoE work between two projections of the engine's.
const Names kLatentWidth = {"moe_latent_size", "routed_expert_hidden_size"};
const Names kSharedWidths = {"shared_expert_intermediate_size",
                             "moe_shared_expert_intermediate_size", "shared_intermediate_size",
                             "share_expert_dim", "share_expert_dims"};
const Names kSharedCounts = {"n_shared_experts", "num_shared_experts", "moe_num_shared_experts",
                             "num_shared_expert"};
const Names kExpertWidths = {"moe_intermediate_size", "expert_ffn_hidden_size", "ffn_hidden_size",
                             "intermediate_size"};

[[noreturn]] void refuse(const ModelConfig& model, const char* feature, Names names) {
  fail(KILN_UNSUPPORTED, "{} ({})", feature, model.quote(names));
}

// In order. Each way of making a layer dense is applied.
std::vector<int> moe_layer_indices(const ModelConfig& model) {
  const Json* frequency = model.find({"moe_layer_freq"});
  const bool listed = frequency != nullptr && frequency->is_array();
  const Json& marks = listed ? model.list({"moe_layer_freq"}) : model.list({"mlp_layer_types"});
  const int period = listed ? 1 : std::max(model.count({"moe_layer_freq"}).value_or(1), 1);
  const int step =
      std::max(model.count({"decoder_sparse_step", "interleave_moe_layer_step"}).value_or(1), 1);
  const int first = model.count({"first_k_dense_replace", "num_dense_layers"}).value_or(0);
  const Json& dense_list = model.list({"mlp_only_layers"});
  const std::set<Json> dense(dense_list.begin(), dense_list.end());

  std::vector<int> indices;
  for (int i = 0, layers = model.layers(); i < layers; ++i) {
    const bool marked_dense = i < std::ssize(marks) && (marks[i] == 0 || marks[i] == "dense");
    if (i >= first && i % period == 0 && (i + 1) % step == 0 && !marked_dense &&
        !dense.contains(i)) {
      indices.push_back(i);
    }
  }
  return indices;
}

// Nothing if the config has only the fields of a plain softmax router, and does not name it.
std::optional<std::string> stated_scoring(const ModelConfig& model) {
  const Names names = {"scoring_func",          "moe_router_activation_func",
                       "moe_router_activation", "score_func",
                       "score_function",        "expert_selection_fn"};
  if (std::optional<std::string> stated = model.text(names)) {
    if (stated != "softmax" && stated != "sigmoid") {
      refuse(model, "routing other than softmax or sigmoid", names);
    }
    return stated;
  }
  if (model.text({"topk_method"}) == "noaux_tc") return "sigmoid";
  // Several heirs of DeepSeek-V3 use its sigmoid and bias without naming them.
  const Names heirs = {"n_routed_experts", "routed_scaling_factor", "router_scaling_factor",
                       "use_expert_bias",  "use_routing_bias",      "n_group"};
  if (model.find(heirs) != nullptr) {
    refuse(model, "routing that the config does not name; add scoring_func", heirs);
  }
  return std::nullopt;
}

Json routing_fields(const ModelConfig& model, ModelLayers& found) {
  if (model.count({"zero_expert_num"}).value_or(0) > 0) {
    refuse(model, "experts that compute nothing", {"zero_expert_num"});
  }
  const std::string method = model.text({"topk_method"}).value_or("noaux_tc");
  if (method != "greedy" && method != "group_limited_greedy" && method != "noaux_tc") {
    refuse(model, "an unknown choice of experts", {"topk_method"});
  }
  const std::optional<std::string> scoring = stated_scoring(model);
  const std::optional<bool> renormalizes =
      model.flag({"norm_topk_prob", "moe_renormalize", "route_norm", "norm_expert_weight"});
  if (!renormalizes) {
    fail(KILN_UNSUPPORTED,
         "routing that the config does not name; add norm_topk_prob, and scoring_func unless it "
         "is softmax");
  }
  if (!scoring) {
    found.notes.emplace_back("the config has no scoring_func, so routing is taken as softmax");
  }
  const int groups = method == "greedy"
                         ? 1
                         : std::max(model.count({"n_group", "num_expert_group"}).value_or(1), 1);
  const Names scale = {"routed_scaling_factor", "moe_routed_scaling_factor",
                       "moe_router_scaling_factor", "router_scaling_factor", "route_scale"};
  return {{"scoring", scoring.value_or("softmax")},
          {"renormalize", *renormalizes},
          {"groups", groups},
          {"top_groups", groups == 1 ? 1 : model.count({"topk_group"}).value_or(groups)},
          {"routed_scale", model.number(scale).value_or(1)},
          {"weight_on_input", model.flag({"moe_apply_router_weight_on_input"}).value_or(false)}};
}

Json activation_fields(const ModelConfig& model) {
  // The first is apart because gpt-oss implies it, and states a hidden_act that it does not use.
  const Names own_names = {"mlp_hidden_act"};
  const Names general_names = {"hidden_activation", "hidden_act"};
  const Names names = model.find(own_names) != nullptr ? own_names : general_names;
  const std::string name = model.text(names).value_or("silu");
  if (name == "swigluoai") {
    return {{"activation", "clamped_swiglu"},
            {"clamp", model.number({"swiglu_limit"}).value_or(7)},
            {"alpha", model.number({"swiglu_alpha"}).value_or(1.702)}};
  }
  if (model.number({"swiglu_limit"}).value_or(0) != 0) {
    refuse(model, "a clamped SwiGLU that is not gpt-oss's", {"swiglu_limit"});
  }
  const Json kinds =
      model.flag({"gated_experts"}) == false
          ? Json{{"relu2", "relu2"}, {"gelu", "gelu"}, {"gelu_pytorch_tanh", "gelu_tanh"}}
          : Json{{"silu", "swiglu"},
                 {"swish", "swiglu"},
                 {"gelu", "geglu"},
                 {"gelu_new", "geglu_tanh"},
                 {"gelu_pytorch_tanh", "geglu_tanh"}};
  const auto kind = kinds.find(name);
  if (kind == kinds.end()) {
    fail(KILN_UNSUPPORTED, "an unknown activation, or one whose gating is not stated ({})",
         model.find(names) != nullptr ? model.quote(names) : "hidden_act");
  }
  return {{"activation", *kind}};
}

// How many run with the routed experts. A wider one is the sum of several of their width.
int fused_shared_experts(const ModelConfig& model, int width, const ExpertFormat& format,
                         ModelLayers& found) {
  const int stated_width = model.count(kSharedWidths).value_or(0);
  const int count =
      stated_width > 0 ? stated_width / width : model.count(kSharedCounts).value_or(0);
  if (stated_width == 0 && count == 0) return 0;

  std::string obstacle;
  if (stated_width % width != 0 || count > kMostSharedExperts) {
    obstacle = fmt::format("are not 1 to {} routed ones wide ({})", kMostSharedExperts,
                           model.quote(stated_width > 0 ? kSharedWidths : kSharedCounts));
  } else if (model.find(kLatentWidth) != nullptr) {
    obstacle = fmt::format("are outside the latent space ({})", model.quote(kLatentWidth));
  } else if (format.shared_experts_differ) {
    obstacle = "are stored in another format than the routed ones (quantization_config)";
  } else {
    return count;
  }
  found.unserved.push_back("the shared experts, which " + obstacle);
  return 0;
}

void add_layers(const ModelConfig& model, const ServingSettings& settings,
                const std::vector<int>& indices, ModelLayers& found) {
  if (model.find(kTopK) == nullptr) {
    refuse(model, "no count of experts for each token; add num_experts_per_tok", kExperts);
  }
  const int width = model.size(kExpertWidths);
  const int hidden = model.find(kLatentWidth) != nullptr ? model.size(kLatentWidth)
                                                         : model.size({"hidden_size", "d_model"});
  Json layer = {{"op", "moe"},
                {"dtype", settings.dtype},
                {"experts", model.size(kExperts)},
                {"top_k", model.size(kTopK)},
                {"hidden", hidden},
                {"intermediate", width},
                {"bias", model.flag({"expert_bias"}).value_or(false)},
                {"batch_invariant", settings.batch_invariant}};
  if (model.flag({"interleaved_experts"}) == true) layer["gate_up_layout"] = "interleaved";
  layer.update(activation_fields(model));
  const std::vector<ExpertFormat> formats = expert_formats(model, indices);
  layer.update(routing_fields(model, found));

  for (const ExpertFormat& format : formats) {
    layer.update({{"weights", format.weights.empty() ? settings.dtype : format.weights},
                  {"group_size", format.group_size},
                  {"shared_experts", settings.separate_shared_experts
                                         ? 0
                                         : fused_shared_experts(model, width, format, found)}});
    found.layers.push_back(
        {.name = "MoE layers", .operations = {layer}, .checkpoint = format.checkpoint});
  }
  const Json& limits = model.list({"swiglu_limits"});
  if (std::any_of(limits.begin(), limits.end(),
                  [](const Json& limit) { return !limit.is_null() && limit != 0; })) {
    found.unserved.emplace_back("the MoE layers that clamp their SwiGLU (swiglu_limits)");
  }
}

// Also for experts that Kiln does not serve, since the plan does not depend on what they compute.
void add_placement(const ModelConfig& model, int experts, int ranks, ModelLayers& found) {
  if (ranks == 1 || experts % ranks != 0 || model.find(kTopK) == nullptr) return;
  const Json descriptor = {
      {"op", "placement"}, {"experts", experts}, {"ranks", ranks}, {"top_k", model.size(kTopK)}};
  found.layers.push_back({.name = "expert placement", .operations = {descriptor}});
}

}  // namespace

void add_moe_layers(const ModelConfig& model, const ServingSettings& settings, ModelLayers& found) {
  if (model.flag({"enable_moe_block"}) == false) return;
  try {
    const std::optional<int> experts = model.count(kExperts);
    if (!experts && model.count(kTopK).value_or(0) > 0) {
      refuse(model, "no count of experts; add num_experts", kTopK);
    }
    if (experts.value_or(0) <= 1) return;
    if (settings.expert_parallel > *experts) {
      fail(KILN_INVALID_ARGUMENT, "ep (--ep) is {}, but the model has {} experts; give no more",
           settings.expert_parallel, *experts);
    }
    const std::vector<int> indices = moe_layer_indices(model);
    if (indices.empty()) return;
    add_placement(model, *experts, settings.expert_parallel, found);
    add_layers(model, settings, indices, found);
  } catch (const Error& error) {
    if (error.status() != KILN_UNSUPPORTED) throw;
    found.unserved.push_back(fmt::format("MoE layers: {}", error.what()));
  }
}

ExpertSizes expert_sizes(const ModelConfig& model) {
  const int experts = model.count(kExperts).value_or(0);
  if (experts <= 1 || model.flag({"enable_moe_block"}) == false) return {};
  const std::vector<int> indices = moe_layer_indices(model);
  if (indices.empty()) return {};
  std::int64_t shared_width = model.count(kSharedWidths).value_or(0);
  if (const int shared = model.count(kSharedCounts).value_or(0); shared_width == 0 && shared > 0) {
    shared_width = std::int64_t{shared} * model.size(kExpertWidths);
  }
  return {.experts = experts,
          .latent = model.count(kLatentWidth).value_or(0),
          .shared_width = shared_width,
          // Gemma 4 has a dense MLP beside its experts.
          .has_dense_layers =
              std::ssize(indices) < model.layers() || model.find({"enable_moe_block"}) != nullptr};
}

Json mlp_activation(const ModelConfig& model) { return activation_fields(model); }

}  // namespace kiln
