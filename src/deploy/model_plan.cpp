#include "deploy/model_plan.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "deploy/attention_layers.h"
#include "deploy/embedding_layers.h"
#include "deploy/gemm_layers.h"
#include "deploy/gpu_share.h"
#include "deploy/moe_layer.h"
#include "deploy/residual_layers.h"
#include "support/error.h"

namespace kiln {
namespace {

constexpr int kMostRanksSuggested = 256;

bool fits(const Layer& layer, int tensor_parallel, int expert_parallel) {
  if (tensor_parallel % expert_parallel != 0 && expert_parallel % tensor_parallel != 0) {
    return false;
  }
  try {
    gpu_share(layer, tensor_parallel, expert_parallel);
    return true;
  } catch (const Error&) {
    return false;
  }
}

// The tensor-parallel sizes that suit each layer that Kiln can serve at all.
std::vector<int> working_sizes(const std::vector<Layer>& layers, int expert_parallel) {
  std::vector<int> sizes(kMostRanksSuggested);
  std::iota(sizes.begin(), sizes.end(), 1);
  for (const Layer& layer : layers) {
    if (!fits(layer, 1, expert_parallel)) continue;
    std::erase_if(sizes, [&](int size) { return !fits(layer, size, expert_parallel); });
  }
  return sizes;
}

template <typename T>
void add_distinct(std::vector<T>& list, const std::vector<T>& more) {
  for (const T& item : more) {
    if (std::ranges::count(list, item) == 0) list.push_back(item);
  }
}

}  // namespace

ModelPlan plan_model(const ModelConfig& model, const ModelOptions& options) {
  const ServingSettings settings = resolve_options(options, model);
  static_cast<void>(model.layers());  // refuses an absurd count, whether or not a reader needs it
  ModelLayers found;
  add_attention_layers(model, settings, found);
  add_moe_layers(model, settings, found);
  add_gemm_layers(model, settings, found);
  add_residual_layers(model, settings, found);
  add_embedding_layers(model, settings, found);

  ModelPlan plan{.notes = found.notes, .attention_scale = attention_scale(model)};
  std::vector<Json> companions;
  for (const Layer& layer : found.layers) {
    try {
      const Layer share = gpu_share(layer, settings.tensor_parallel, settings.expert_parallel);
      add_distinct(plan.descriptors, share.operations);
      add_distinct(companions, share.companions);
    } catch (const Error& error) {
      // A layer that fits one GPU is not given up for the way it was divided.
      if (fits(layer, 1, settings.expert_parallel)) {
        fail(KILN_INVALID_ARGUMENT, "tp (--tp) {} does not fit the {}: {}. Sizes that work: {}",
             settings.tensor_parallel, layer.name, error.what(),
             fmt::join(working_sizes(found.layers, settings.expert_parallel), ", "));
      }
      found.unserved.push_back(fmt::format("{}: {}", layer.name, error.what()));
    }
  }
  add_distinct(plan.descriptors, companions);
  add_distinct(plan.unserved, found.unserved);

  if (plan.attention_scale) {
    plan.notes.push_back(
        fmt::format("pass scale {:.9g} to each attention run", *plan.attention_scale));
  }
  for (const char* encoder : {"vision_config", "audio_config"}) {
    if (model.find({encoder}) == nullptr) continue;
    plan.notes.push_back(
        fmt::format("only the language model is planned, not the encoder under {}", encoder));
  }
  return plan;
}

}  // namespace kiln
