#pragma once

#include "deploy/layer.h"
#include "deploy/model_config.h"
#include "deploy/model_options.h"

namespace kiln {

// Whether all of the model's attention is DeepSeek-V4's, whose rows are both key and value.
bool has_compressed_attention(const ModelConfig& model);

void add_compressed_layers(const ModelConfig& model, const ServingSettings& settings,
                           ModelLayers& found);

}  // namespace kiln
