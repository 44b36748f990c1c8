#pragma once

#include "deploy/layer.h"
#include "deploy/model_config.h"
#include "deploy/model_options.h"

namespace kiln {

// Adds what the model has in place of a plain residual sum, if anything. Every GPU runs it whole.
void add_residual_layers(const ModelConfig& model, const ServingSettings& settings,
                         ModelLayers& found);

}  // namespace kiln
