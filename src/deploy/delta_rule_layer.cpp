#include "deploy/delta_rule_layer.h"

#include "deploy/gpu_share.h"
#include "support/error.h"

namespace kiln {
namespace {

constexpr int kUsualConvTaps = 4;

// Checkpoints nest the sizes, and transformers writes them out flat.
std::optional<Json> kda_fields(const ModelConfig& model) {
  const ModelConfig nested = model.section({"linear_attn_config"});
  const auto count = [&](const char* nested_name, const char* flat_name) {
    const std::optional<int> value = nested.count({nested_name});
    return value ? value : model.count({flat_name});
  };
  const std::optional<int> heads = count("num_heads", "linear_num_heads");
  const std::optional<int> head_dim = count("head_dim", "linear_head_dim");
  if (heads.value_or(0) <= 0 || !head_dim) return std::nullopt;

  Json fields = {
      {"heads", *heads},
      {"value_heads", *heads},
      {"head_dim", *head_dim},
      {"gate", "softplus"},
      {"conv_taps",
       count("short_conv_kernel_size", "linear_conv_kernel_dim").value_or(kUsualConvTaps)},
      {"out_norm", "sigmoid"}};
  std::optional<double> lower_bound = nested.number({"gate_lower_bound"});
  if (!lower_bound) lower_bound = model.number({"linear_lower_bound"});
  if (lower_bound) fields.update({{"gate", "bounded"}, {"gate_bound", -*lower_bound}});
  return fields;
}

std::optional<Json> gated_delta_net_fields(const ModelConfig& model) {
  for (const char* size :
       {"linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim"}) {
    if (model.find({size}) == nullptr) return std::nullopt;
  }
  const int head_dim = model.size({"linear_key_head_dim"});
  const std::string out_gate = model.text({"output_gate_type"}).value_or("silu");
  return Json{{"heads", model.size({"linear_num_key_heads"})},
              {"value_heads", model.size({"linear_num_value_heads"})},
              {"head_dim", head_dim},
              {"value_dim", model.count({"linear_value_head_dim"}).value_or(head_dim)},
              {"decay", "head"},
              {"gate", "softplus"},
              {"conv_taps", model.count({"linear_conv_kernel_dim"}).value_or(kUsualConvTaps)},
              {"out_norm", out_gate == "swish" ? "silu" : out_gate}};
}

}  // namespace

std::optional<Layer> delta_rule_layer(const ModelConfig& model, const ServingSettings& settings) {
  std::optional<Json> fields = gated_delta_net_fields(model);
  const char* name = fields ? "Gated DeltaNet" : "KDA";
  if (!fields) fields = kda_fields(model);
  if (!fields) return std::nullopt;
  if (model.flag({"linear_allow_neg_eigval"}).value_or(false)) {
    fail(KILN_UNSUPPORTED, "{} doubles beta, which Kiln keeps below 1",
         model.quote({"linear_allow_neg_eigval"}));
  }
  fields->update({{"op", "delta_rule"},
                  {"dtype", settings.dtype},
                  {"norm_eps", model.number({"rms_norm_eps"}).value_or(1e-6)}});
  return Layer{.name = name, .divide = [whole = *fields](int ranks) {
                 Json share = whole;
                 share["value_heads"] = divide_among(whole["value_heads"], "value_heads", ranks);
                 share["heads"] = divide_or_replicate(whole["heads"], "heads", ranks);
                 return std::vector<Json>(1, share);
               }};
}

}  // namespace kiln
