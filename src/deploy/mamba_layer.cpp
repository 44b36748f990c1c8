#include "deploy/mamba_layer.h"

#include <utility>

#include "deploy/gpu_share.h"
#include "support/error.h"

namespace kiln {
namespace {

const ModelConfig::Names kStateDim = {"mamba_d_state", "ssm_state_size", "mamba_state_dim",
                                      "state_size"};
const ModelConfig::Names kTaps = {"mamba_d_conv", "conv_kernel"};
const ModelConfig::Names kExpand = {"mamba_expand", "expand"};
const ModelConfig::Names kMambaHeads = {"mamba_num_heads", "mamba_n_heads", "n_mamba_heads",
                                        "num_heads"};
const ModelConfig::Names kGroups = {"mamba_n_groups", "mamba_num_groups", "mamba_ngroups",
                                    "n_groups"};

Json convolution(const std::string& dtype, std::uint64_t channels, int taps,
                 const char* activation) {
  return {{"op", "short_conv"},
          {"dtype", dtype},
          {"channels", channels},
          {"taps", taps},
          {"activation", activation}};
}

int inner_channels(const ModelConfig& model) {
  if (const std::optional<int> stated = model.count({"mamba_d_ssm"})) return *stated;
  const std::int64_t channels = std::int64_t{model.size(kExpand)} * model.size({"hidden_size"});
  if (!std::in_range<int>(channels)) fail(KILN_UNSUPPORTED, "{} channels", channels);
  return static_cast<int>(channels);
}

Layer mamba1_layer(const ModelConfig& model, const std::string& dtype) {
  return {.name = "Mamba-1",
          .divide = [dtype, whole = inner_channels(model), taps = model.size(kTaps),
                     state_dim = model.size(kStateDim)](int ranks) {
            const int channels = divide_among(whole, "channels", ranks);
            const Json scan = {{"op", "mamba"},        {"version", 1},           {"dtype", dtype},
                               {"channels", channels}, {"state_dim", state_dim}, {"gate", true}};
            return std::vector{convolution(dtype, channels, taps, "silu"), scan};
          }};
}

int mamba2_head_dim(const ModelConfig& model, int heads) {
  const ModelConfig::Names names = {"mamba_head_dim", "mamba_d_head", "mamba_headdim"};
  const Json* stated = model.find(names);
  return stated != nullptr && *stated != "auto" ? model.size(names) : inner_channels(model) / heads;
}

Layer mamba2_layer(const ModelConfig& model, const std::string& dtype) {
  const int heads = model.size(kMambaHeads);
  // Falcon-H1 may have no norm, or one ahead of the gate, which leaves both to the engine.
  const bool has_norm = model.flag({"mamba_rms_norm"}).value_or(true);
  const bool gate = !has_norm || !model.flag({"mamba_norm_before_gate"}).value_or(false);
  const Json whole = {{"op", "mamba"},
                      {"version", 2},
                      {"dtype", dtype},
                      {"heads", heads},
                      {"head_dim", mamba2_head_dim(model, heads)},
                      {"groups", model.size(kGroups)},
                      {"state_dim", model.size(kStateDim)},
                      {"gate", gate}};
  return {.name = "Mamba-2",
          .divide = [whole, normed = has_norm && gate, taps = model.size(kTaps)](int ranks) {
            Json scan = whole;
            scan["heads"] = divide_among(whole["heads"], "heads", ranks);
            scan["groups"] = divide_or_replicate(whole["groups"], "groups", ranks);
            // The norm of a group that several GPUs share needs an all-reduce.
            if (normed && whole["groups"] >= ranks) scan["norm_groups"] = scan["groups"];
            // It covers x, b and c. Unsigned, since the sizes are not yet known to be sane.
            const auto size = [&](const char* name) { return scan[name].get<std::uint64_t>(); };
            const std::uint64_t channels =
                size("heads") * size("head_dim") + 2 * size("groups") * size("state_dim");
            return std::vector{convolution(scan["dtype"], channels, taps, "silu"), scan};
          }};
}

}  // namespace

std::optional<Layer> mamba_layer(const ModelConfig& model, const ServingSettings& settings) {
  if (model.find(kStateDim) == nullptr || model.find(kTaps) == nullptr) return std::nullopt;
  const bool has_heads = model.find(kMambaHeads) != nullptr;
  const bool has_width = model.find(kExpand) != nullptr && model.find({"hidden_size"}) != nullptr;
  const bool has_head_dim = has_heads && model.find({"mamba_head_dim"}) != nullptr;
  if (!has_width && !has_head_dim) return std::nullopt;
  if (!has_heads) return mamba1_layer(model, settings.dtype);
  if (model.find(kGroups) == nullptr) {
    fail(KILN_UNSUPPORTED, "Mamba-1 with several heads ({})", model.quote(kMambaHeads));
  }
  return mamba2_layer(model, settings.dtype);
}

std::optional<Layer> conv_layer(const ModelConfig& model, const ServingSettings& settings) {
  if (model.find({"conv_L_cache"}) == nullptr) return std::nullopt;
  return Layer{.name = "short convolution",
               .divide = [dtype = settings.dtype, whole = model.size({"hidden_size"}),
                          taps = model.size({"conv_L_cache"})](int ranks) {
                 const int channels = divide_among(whole, "channels", ranks);
                 return std::vector<Json>(1, convolution(dtype, channels, taps, "none"));
               }};
}

}  // namespace kiln
