#include "deploy/compressed_layers.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "deploy/layer_types.h"
#include "ops/resources.h"

namespace kiln {
namespace {

constexpr const char* kSelecting = "compressed_sparse_attention";
constexpr const char* kHeavy = "heavily_compressed_attention";

// The kinds of layer, as transformers names them. A checkpoint gives each layer's rate instead.
std::set<std::string> kinds_of(const ModelConfig& model) {
  if (!model.list({"layer_types"}).empty()) {
    const std::vector<std::string> types = layer_types(model).of_layer;
    return {types.begin(), types.end()};
  }
  const Json& rates = model.list({"compress_ratios"});
  if (rates.empty()) return {kSelecting, kHeavy};
  std::set<std::string> kinds;
  for (const Json& rate : rates) {
    kinds.insert(rate == 0   ? std::string(kSlidingAttention)
                 : rate == 4 ? kSelecting
                 : rate == 128
                     ? kHeavy
                     : fmt::format("compress_ratios of {:.40}", rate.dump(-1, ' ', true)));
  }
  return kinds;
}

// The most compressed entries that a query of this kind of layer attends.
int listed_entries(const ModelConfig& model, const std::string& kind) {
  if (kind == kSelecting) return model.size({"index_topk"});
  const int rate = model.section({"compress_rates"}).count({kHeavy}).value_or(128);
  return static_cast<int>(
      ceil_div<std::int64_t>(model.size({"max_position_embeddings"}), std::max(rate, 1)));
}

Layer layer_of(const ModelConfig& model, const std::string& kind, const ServingSettings& settings) {
  const int rope_dim = model.size({"qk_rope_head_dim"});
  const int latent_dim = model.size({"head_dim"}) - rope_dim;
  const int window = model.size({"sliding_window"});
  Json cache = {{"dtype", settings.dtype},
                {"kv_dtype", settings.kv_dtype},
                {"page_size", settings.page_size}};
  if (settings.kv_dtype == "fp8_e4m3") cache["kv_scales"] = "group";

  Json attention = cache;
  attention.update({{"op", "mla"},
                    {"q_heads", model.size({"num_attention_heads"})},
                    {"latent_dim", latent_dim},
                    {"rope_dim", rope_dim},
                    {"top_k", window},
                    {"sinks", true},
                    {"q_norm", true},
                    {"rotate_q", true},
                    {"unrotate_out", true},
                    {"batch_invariant", settings.batch_invariant}});
  if (kind != kSlidingAttention) {
    attention.update(
        {{"top_k", listed_entries(model, kind)}, {"top_k_lens", true}, {"extra_top_k", window}});
  }
  // Engines differ in whether the output projection takes FP8, and in who rotates new entries.
  Json casting = attention;
  casting["out_dtype"] = "fp8_e4m3";
  cache.update(
      {{"op", "append"}, {"kv_heads", 1}, {"head_dim", rope_dim}, {"value_dim", latent_dim}});
  Json rotating = cache;
  rotating.update({{"rope_dim", rope_dim}, {"rope_interleaved", true}});
  return {.name = fmt::format("{} layers", kind),
          .operations = {attention, casting},
          .companions = {cache, rotating}};
}

}  // namespace

bool has_compressed_attention(const ModelConfig& model) {
  return model.flag({"compressed_attention"}) == true;
}

void add_compressed_layers(const ModelConfig& model, const ServingSettings& settings,
                           ModelLayers& found) {
  for (const std::string& kind : kinds_of(model)) {
    if (kind == kSlidingAttention || kind == kSelecting || kind == kHeavy) {
      found.layers.push_back(layer_of(model, kind, settings));
    } else {
      found.unserved.push_back(fmt::format("{:.80} layers", Json(kind).dump(-1, ' ', true)));
    }
  }
  found.notes.emplace_back(
      "the compressor, and the indexer that selects among its entries, are the engine's");
}

}  // namespace kiln
