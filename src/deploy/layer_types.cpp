#include "deploy/layer_types.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <set>

#include "support/error.h"

namespace kiln {
namespace {

constexpr std::string_view kLinearAttention = "linear_attention";
constexpr std::string_view kStateSpace = "state_space";

using Found = std::optional<LayerTypes>;

LayerTypes tabulate(const char* field, std::size_t layers,
                    const std::function<std::string_view(int)>& type_of) {
  LayerTypes types{.field = field};
  for (std::size_t i = 0; i < layers; ++i) {
    types.of_layer.emplace_back(type_of(static_cast<int>(i)));
  }
  return types;
}

// Full attention in every `period`-th layer, and `other` between. A period of 0 never comes.
LayerTypes periodic(const ModelConfig& model, const char* field, int period,
                    std::string_view other) {
  return tabulate(field, model.layers(), [&](int i) {
    return period > 0 && (i + 1) % period == 0 ? kFullAttention : other;
  });
}

std::string_view usual_name(std::string_view type) {
  // An indexer's selection is read from index_topk.
  for (const char* full :
       {"attention", "global", "indexed_attention", "deepseek_sparse_attention"}) {
    if (type == full) return kFullAttention;
  }
  if (type == "minimax_m3_sparse") return kBlockSparseAttention;
  return type == "local" ? kSlidingAttention : type;
}

Found from_names(const ModelConfig& model) {
  for (const char* field : {"layer_types", "layers_block_type", "attention_layers"}) {
    const Json& names = model.list({field});
    if (names.empty()) continue;
    return tabulate(field, names.size(), [&](int i) {
      if (!names[i].is_string()) {
        fail(KILN_INVALID_ARGUMENT, "the model's \"{}\" holds {:.80}; it must list names", field,
             names[i].dump(-1, ' ', true));
      }
      const auto& name = names[i].get_ref<const std::string&>();
      // Only MLA reads an indexer's keys one by one.
      const bool foreign_index =
          name == "indexed_attention" && model.find({"kv_lora_rank"}) == nullptr;
      if (!foreign_index) return usual_name(name);
      return model.find({"index_block_size"}) != nullptr ? kBlockSparseAttention
                                                         : std::string_view(name);
    });
  }
  return std::nullopt;
}

// Nemotron-H's letters.
Found from_letters(const ModelConfig& model) {
  const char* field = "hybrid_override_pattern";
  const std::string letters = model.text({field}).value_or("");
  if (letters.empty()) return std::nullopt;
  if (letters.size() > ModelConfig::kMaxLayers) {
    fail(KILN_INVALID_ARGUMENT, "the model's \"{}\" has {} layers; the limit is {}", field,
         letters.size(), ModelConfig::kMaxLayers);
  }
  return tabulate(field, letters.size(), [&](int i) -> std::string_view {
    if (letters[i] == '*') return kFullAttention;
    if (letters[i] == 'E') return "moe";
    return letters[i] == '-' ? "mlp" : kStateSpace;
  });
}

// Lists with a number for each layer.
Found from_numbers(const ModelConfig& model) {
  struct Code {
    const ModelConfig& owner;
    const char* field;
    std::string_view zero;
    std::string_view other;
  };
  const ModelConfig sparse = model.section({"sparse_attention_config"});
  const bool is_sparse = sparse.flag({"use_sparse_attention"}) != false;
  for (const Code& code :
       {Code{model, "compress_ratios", kSlidingAttention, "compressed_attention"},
        Code{model, "hybrid_layer_pattern", kFullAttention, kSlidingAttention},
        Code{model, "attn_type_list", kLinearAttention, kFullAttention},
        Code{sparse, "sparse_attention_freq", kFullAttention,
             is_sparse ? kBlockSparseAttention : kFullAttention}}) {
    const Json& numbers = code.owner.list({code.field});
    if (numbers.empty()) continue;
    return tabulate(code.field, numbers.size(),
                    [&](int i) { return numbers[i] == 0 ? code.zero : code.other; });
  }
  return std::nullopt;
}

// Lists of the layers of one type.
Found from_indices(const ModelConfig& model) {
  struct Listing {
    const ModelConfig& owner;
    const char* field;
    int first_index;
    std::string_view listed;
    std::string_view other;
  };
  const ModelConfig linear = model.section({"linear_attn_config"});
  for (const Listing& listing :
       {Listing{linear, "kda_layers", 1, kLinearAttention, kFullAttention},
        Listing{model, "attn_layer_indices", 0, kFullAttention, kStateSpace},
        Listing{model, "full_attn_idxs", 0, kFullAttention, "conv"},
        Listing{model, "cross_attention_layers", 0, "cross_attention", kFullAttention}}) {
    const Json& list = listing.owner.list({listing.field});
    if (list.empty()) continue;
    const std::set<Json> indices(list.begin(), list.end());
    return tabulate(listing.field, model.layers(), [&](int i) {
      return indices.contains(i + listing.first_index) ? listing.listed : listing.other;
    });
  }
  return std::nullopt;
}

// DeciLM describes each block, and some have no attention.
Found from_blocks(const ModelConfig& model) {
  const Json& blocks = model.list({"block_configs"});
  if (blocks.empty()) return std::nullopt;
  return tabulate("block_configs", blocks.size(), [&](int i) -> std::string_view {
    if (!blocks[i].is_object() || !blocks[i].contains("attention")) return "unknown";
    const ModelConfig attention = model.with(blocks[i]).section({"attention"});
    if (attention.flag({"no_op"}) == true || attention.flag({"replace_with_linear"}) == true) {
      return "mlp";
    }
    return attention.find({"window_length"}) != nullptr ? "window_length" : kFullAttention;
  });
}

Found from_hybrid_period(const ModelConfig& model) {
  if (const auto period = model.count({"full_attention_interval"})) {
    return periodic(model, "full_attention_interval", *period, kLinearAttention);
  }
  if (const auto period = model.count({"attn_layer_period"})) {
    return periodic(model, "attn_layer_period", *period, kStateSpace);
  }
  return std::nullopt;
}

// Llama 4's layers with RoPE, which no_rope_layers marks with 1, are the chunked ones.
Found from_chunks(const ModelConfig& model) {
  const char* field = "attention_chunk_size";
  if (model.count({field}).value_or(0) == 0) return std::nullopt;
  const Json& has_rope = model.list({"no_rope_layers"});
  if (has_rope.empty()) {
    return periodic(model, field, model.count({"no_rope_layer_interval"}).value_or(4),
                    kChunkedAttention);
  }
  return tabulate(field, has_rope.size(),
                  [&](int i) { return has_rope[i] == 0 ? kFullAttention : kChunkedAttention; });
}

Found from_window(const ModelConfig& model) {
  const char* field = "sliding_window";
  if (model.find({field}) == nullptr) return std::nullopt;
  const ModelConfig::Names pattern_names = {"sliding_window_pattern", "_sliding_window_pattern",
                                            "global_attn_every_n_layers"};
  if (const Json* pattern = model.find(pattern_names)) {
    if (!pattern->is_string()) {
      return periodic(model, field, *model.count(pattern_names), kSlidingAttention);
    }
    // EXAONE's "LLLG": local and global.
    const auto& letters = pattern->get_ref<const std::string&>();
    return tabulate(field, model.layers(), [&](int i) {
      return !letters.empty() && letters[i % letters.size()] == 'G' ? kFullAttention
                                                                    : kSlidingAttention;
    });
  }
  const int first_sliding = model.count({"max_window_layers"}).value_or(0);
  return tabulate(field, model.layers(),
                  [&](int i) { return i < first_sliding ? kFullAttention : kSlidingAttention; });
}

// A size of one type of layer, and the general one that it replaces there.
struct Override {
  std::string_view type;
  const char* field;
  const char* replaces;
};

constexpr Override kOverrides[] = {
    {kFullAttention, "global_head_dim", "head_dim"},
    {kFullAttention, "num_global_key_value_heads", "num_key_value_heads"},
    {kSlidingAttention, "swa_num_attention_heads", "num_attention_heads"},
    {kSlidingAttention, "num_sliding_attention_heads", "num_attention_heads"},
    {kSlidingAttention, "swa_num_key_value_heads", "num_key_value_heads"},
    {kSlidingAttention, "swa_head_dim", "head_dim"},
    {kSlidingAttention, "swa_v_head_dim", "v_head_dim"},
};

Json overrides_of_type(const ModelConfig& model, std::string_view type) {
  Json fields = Json::object();
  if (type == kSlidingAttention) {
    if (const std::optional<int> factor = model.count({"swa_kv_head_factor"})) {
      fields["num_key_value_heads"] = std::int64_t{*factor} * model.size({"num_key_value_heads"});
    }
    const ModelConfig other = model.section({"attention_other_setting"});  // Step's
    if (const auto heads = other.count({"num_attention_heads"})) {
      fields["num_attention_heads"] = *heads;
    }
  }
  for (const Override& each : kOverrides) {
    if (each.type == type && model.find({each.field}) != nullptr) {
      fields[each.replaces] = model.size({each.field});
    }
  }
  const char* sink_field =
      type == kSlidingAttention ? "add_swa_attention_sink_bias" : "add_full_attention_sink_bias";
  if (const std::optional<bool> sinks = model.flag({sink_field}))
    fields["attention_sinks"] = *sinks;
  // Gemma 4's full layers have a count of their own only where K is also V.
  if (type == kFullAttention && model.flag({"attention_k_eq_v"}) == false) {
    fields.erase("num_key_value_heads");
  }
  return fields;
}

// Qwen's sparse layers go by several names.
LayerTypes with_indexers(const ModelConfig& model, LayerTypes types) {
  if (model.find({"indexer_budget"}) == nullptr) return types;
  for (std::string& type : types.of_layer) {
    if (type == kFullAttention || type == "qwen_sparse_attention" || type == "indexed_attention") {
      type = kBlockSparseAttention;
    }
  }
  return types;
}

}  // namespace

LayerTypes layer_types(const ModelConfig& model) {
  for (const auto reader : {from_names, from_letters, from_numbers, from_indices, from_blocks,
                            from_hybrid_period, from_chunks, from_window}) {
    if (Found types = reader(model)) return with_indexers(model, *types);
  }
  return with_indexers(model, periodic(model, "", 1, kFullAttention));
}

Json layer_overrides(const ModelConfig& model, int index, std::string_view type) {
  Json fields = overrides_of_type(model, type);
  const auto at = static_cast<std::size_t>(index);
  if (const Json& heads = model.list({"num_attention_heads_per_layer"}); at < heads.size()) {
    fields["num_attention_heads"] = heads[at];
  }
  if (const Json& blocks = model.list({"block_configs"});
      at < blocks.size() && blocks[at].contains("attention")) {
    const int group = model.with(blocks[at]).section({"attention"}).size({"n_heads_in_group"});
    fields["num_key_value_heads"] = model.size({"num_attention_heads"}) / group;
  }
  // transformers pads these keys with zeros, so that they sort.
  if (const Json* by_index = model.find({"per_layer_config"})) {
    for (int digits = 1; digits <= 4; ++digits) {
      const auto own = by_index->find(fmt::format("{:0{}}", index, digits));
      if (own != by_index->end() && own->is_object()) fields.update(*own);
    }
  }
  return fields;
}

}  // namespace kiln
