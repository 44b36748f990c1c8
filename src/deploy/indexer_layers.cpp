#include "deploy/indexer_layers.h"

#include <fmt/format.h>

#include <optional>

#include "ops/operation.h"
#include "support/error.h"

namespace kiln {
namespace {

constexpr const char* kName = "sparse attention's indexer";

// MiniMax's checkpoints keep their sizes in a section, under other names.
std::optional<int> block_field(const ModelConfig& model, const char* name, const char* in_section) {
  if (const std::optional<int> value = model.count({name})) return value;
  return model.section({"sparse_attention_config"}).count({in_section});
}

Json indexer(const ServingSettings& settings, int heads, int dim) {
  return {{"op", "indexer"},
          {"dtype", settings.dtype},
          {"q_heads", heads},
          {"head_dim", dim},
          {"page_size", settings.page_size}};
}

// DeepSeek's. Engines keep its keys in FP8 or not, whatever the latent cache holds.
std::vector<Json> by_token(const ModelConfig& model, int top_k, const ServingSettings& settings) {
  const std::optional<int> heads = model.count({"index_n_heads"});
  if (!heads) return {};
  const Json wide = indexer(settings, *heads, model.count({"index_head_dim"}).value_or(128));
  Json fp8 = wide;
  fp8["kv_dtype"] = "fp8_e4m3";
  return {wide, fp8, {{"op", "top_k"}, {"top_k", top_k}, {"page_size", settings.page_size}}};
}

// Qwen's. A page of index keys covers the tokens of a page of the KV cache.
std::vector<Json> by_pooled_key(const ModelConfig& model, int block,
                                const ServingSettings& settings) {
  if (block == 1 || settings.page_size % block != 0) return {};
  Json scores =
      indexer(settings, model.size({"indexer_n_heads"}), model.size({"indexer_head_dim"}));
  scores.update(
      {{"page_size", settings.page_size / block}, {"key_tokens", block}, {"open_block", true}});
  return {scores, {{"op", "top_k"}, {"top_k", model.size({"indexer_budget"}) / block + 1}}};
}

// MiniMax's.
std::vector<Json> by_block(const ModelConfig& model, const Json& attention,
                           const ServingSettings& settings) {
  const std::optional<int> heads = block_field(model, "index_n_heads", "sparse_num_index_heads");
  const std::optional<int> top_k = block_field(model, "index_topk_blocks", "sparse_topk_blocks");
  if (!heads || !top_k) return {};
  Json scores = indexer(settings, *heads,
                        block_field(model, "index_head_dim", "sparse_index_dim").value_or(128));
  scores["sparse_block"] = attention.at("sparse_block");
  scores["local_blocks"] =
      block_field(model, "index_local_blocks", "sparse_local_block").value_or(1);
  return {scores, {{"op", "top_k"}, {"top_k", *top_k}, {"heads", *heads}}};
}

// It only saves time, so a layer that it cannot serve lacks nothing.
void add_sparse_prefill(const Json& attention, int top_k, ModelLayers& found) {
  Json prefill = {{"op", "sparse_prefill"}, {"top_k", top_k}};
  Json equivalent = {{"op", "attention"}};
  for (const char* name :
       {"dtype", "q_heads", "kv_heads", "head_dim", "page_size", "sparse_block"}) {
    prefill[name] = equivalent[name] = attention.at(name);
  }
  try {
    make_operation(prefill);
    if (make_operation(equivalent)->descriptor() != make_operation(attention)->descriptor()) return;
  } catch (const Error&) {
    return;
  }
  found.layers.push_back({.name = "block-sparse prefill", .operations = {prefill}});
}

}  // namespace

int sparse_block_size(const ModelConfig& model) {
  const ModelConfig::Names names = {"index_block_size", "indexer_compress_ratio"};
  return model.find(names) != nullptr
             ? model.size(names)
             : model.section({"sparse_attention_config"}).size({"sparse_block_size"});
}

void add_indexer_layers(const ModelConfig& model, const Json& attention,
                        const ServingSettings& settings, ModelLayers& found) {
  const int top_k = attention.value("top_k", 0);
  const int block = attention.value("sparse_block", 0);
  if (top_k == 0 && block == 0) return;

  std::vector<Json> operations;
  if (settings.page_size > 0) {
    operations = top_k > 0                                   ? by_token(model, top_k, settings)
                 : model.find({"indexer_budget"}) != nullptr ? by_pooled_key(model, block, settings)
                                                             : by_block(model, attention, settings);
  }
  if (operations.empty()) {
    found.notes.push_back(fmt::format(
        "{} is the engine's: the config lacks its sizes, or page_size does not suit it", kName));
    return;
  }
  found.layers.push_back({.name = kName, .operations = operations});
  if (block > 0) add_sparse_prefill(attention, operations.back().at("top_k"), found);
}

}  // namespace kiln
