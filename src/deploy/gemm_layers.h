#pragma once

#include "deploy/layer.h"
#include "deploy/model_config.h"
#include "deploy/model_options.h"

namespace kiln {

// Adds the dense projections around the layers that are already `found`, as tensor-parallel engines
// stack and divide them, or names them as unserved.
void add_gemm_layers(const ModelConfig& model, const ServingSettings& settings, ModelLayers& found);

}  // namespace kiln
