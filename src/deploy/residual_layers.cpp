#include "deploy/residual_layers.h"

#include <fmt/format.h>

#include "ops/resources.h"

namespace kiln {
namespace {

Json descriptor_of(const char* op, const ModelConfig& model, const ServingSettings& settings) {
  Json descriptor = {
      {"op", op}, {"dtype", settings.dtype}, {"hidden", model.size({"hidden_size"})}};
  if (const auto eps = model.number({"rms_norm_eps"})) descriptor["norm_eps"] = *eps;
  return descriptor;
}

void add_attn_res(const ModelConfig& model, const ServingSettings& settings, ModelLayers& found) {
  if (model.find({"n_layers_per_attn_res_block"}) != nullptr) {
    found.unserved.push_back(fmt::format("attention residuals with normalised values ({})",
                                         model.quote({"n_layers_per_attn_res_block"})));
  }
  const int block_layers = model.count({"attn_res_block_size"}).value_or(0);
  if (block_layers == 0) return;
  found.layers.push_back(
      {.name = "attention residuals", .operations = {descriptor_of("attn_res", model, settings)}});
  // A layer of its own, since the merge can do without it.
  Json summary = descriptor_of("attn_res_summary", model, settings);
  summary["max_blocks"] = ceil_div(model.layers(), std::min(block_layers, model.layers()));
  found.layers.push_back({.name = "summaries of attention residuals", .operations = {summary}});
}

void add_mhc(const ModelConfig& model, const ServingSettings& settings, ModelLayers& found) {
  const int streams = model.count({"hc_mult"}).value_or(1);
  if (streams <= 1) return;
  const auto rounds = model.count({"hc_sinkhorn_iters"});
  if (!rounds) {
    found.unserved.push_back(
        fmt::format("hyper-connections without hc_sinkhorn_iters ({})", model.quote({"hc_mult"})));
    return;
  }
  Json descriptor = descriptor_of("mhc", model, settings);
  // No field says so.
  const bool single_pass = model.text({"model_type"}).value_or("").starts_with("deepseek_v41");
  descriptor.update(
      {{"streams", streams}, {"sinkhorn_rounds", *rounds}, {"single_pass", single_pass}});
  if (const auto eps = model.number({"hc_eps"})) descriptor["eps"] = *eps;
  found.layers.push_back({.name = "mHC", .operations = {descriptor}});
}

void add_hyper_connection(const ModelConfig& model, const ServingSettings& settings,
                          ModelLayers& found) {
  const auto rank = model.count({"hc_lowrank"});
  if (!rank) return;
  Json descriptor = descriptor_of("hyper_connection", model, settings);
  descriptor["rank"] = *rank;
  if (const auto streams = model.count({"hc_count"})) descriptor["streams"] = *streams;
  found.layers.push_back({.name = "hyper-connections", .operations = {descriptor}});
}

}  // namespace

void add_residual_layers(const ModelConfig& model, const ServingSettings& settings,
                         ModelLayers& found) {
  const std::size_t before = found.layers.size();
  add_attn_res(model, settings, found);
  add_mhc(model, settings, found);
  add_hyper_connection(model, settings, found);
  if (settings.batch_invariant && found.layers.size() > before) {
    found.notes.push_back(
        fmt::format("batch invariance does not extend to the {}", found.layers[before].name));
  }
}

}  // namespace kiln
