#include "deploy/embedding_layers.h"

#include <fmt/format.h>

#include "support/error.h"

namespace kiln {
namespace {

constexpr const char* kName = "n-gram embeddings";

Json heads_of(int ngram, int ngram_heads) {
  return {{"ngram", ngram}, {"heads", std::int64_t{ngram - 1} * ngram_heads}};
}

// Qwen's per-layer embeddings. The defaults are those of its class.
Json per_layer_table(const ModelConfig& model) {
  Json table = heads_of(model.count({"ngram_size"}).value_or(3),
                        model.count({"heads_per_ngram"}).value_or(8));
  const std::int64_t heads = table.at("heads");
  const int width = model.size({"ple_embed_dim", "hidden_size"});
  if (heads <= 0 || width % heads != 0) {
    fail(KILN_UNSUPPORTED, "{} heads do not divide their width ({})", heads,
         model.quote({"ple_embed_dim", "hidden_size"}));
  }
  table["head_dim"] = width / heads;
  const std::string stored = model.text({"ple_embedding_dtype"}).value_or("bfloat16");
  if (stored == "float8_e4m3fn") {
    table["table_dtype"] = "fp8_e4m3";
  } else if (stored != "bfloat16" && stored != "float16") {
    fail(KILN_UNSUPPORTED, "a table that is neither 16-bit nor FP8 ({})",
         model.quote({"ple_embedding_dtype"}));
  }
  return table;
}

// DeepSeek's, which is published in FP8.
Json engram_table(const ModelConfig& model) {
  for (const char* name : {"engram_max_ngram_size", "engram_n_heads", "engram_head_dim"}) {
    if (model.find({name}) != nullptr) continue;
    fail(KILN_UNSUPPORTED, "no {} ({})", name, model.quote({"engram_layer_ids"}));
  }
  Json table = heads_of(model.size({"engram_max_ngram_size"}), model.size({"engram_n_heads"}));
  table.update({{"head_dim", model.size({"engram_head_dim"})}, {"table_dtype", "fp8_e4m3"}});
  return table;
}

}  // namespace

void add_embedding_layers(const ModelConfig& model, const ServingSettings& settings,
                          ModelLayers& found) {
  const bool is_engram = !model.list({"engram_layer_ids"}).empty();
  if (!is_engram && model.list({"ple_layer_ids"}).empty()) return;
  try {
    Json descriptor = is_engram ? engram_table(model) : per_layer_table(model);
    descriptor.update({{"op", "row_gather"}, {"dtype", settings.dtype}});
    found.layers.push_back({.name = kName, .operations = {descriptor}});
  } catch (const Error& error) {
    if (error.status() != KILN_UNSUPPORTED) throw;
    found.unserved.push_back(fmt::format("{}: {}", kName, error.what()));
  }
}

}  // namespace kiln
