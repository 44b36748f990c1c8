#pragma once

#include "deploy/layer.h"
#include "deploy/model_config.h"
#include "deploy/model_options.h"

namespace kiln {

// Adds the model's MoE layers, one for each weight format, or names them as unserved.
void add_moe_layers(const ModelConfig& model, const ServingSettings& settings, ModelLayers& found);

// What the dense projections around the experts need to know.
struct ExpertSizes {
  int experts = 0;
  int latent = 0;                 // 0: the experts work on the hidden state
  std::int64_t shared_width = 0;  // of all the shared experts together
  bool has_dense_layers = true;
};

// Both may throw KILN_UNSUPPORTED. The second gives descriptor fields.
ExpertSizes expert_sizes(const ModelConfig& model);
Json mlp_activation(const ModelConfig& model);

}  // namespace kiln
