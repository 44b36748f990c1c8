#pragma once

#include "deploy/layer.h"
#include "deploy/model_config.h"
#include "deploy/model_options.h"

namespace kiln {

// The gathers from a model's tables of n-gram embeddings. Ranks share a table by its rows, so all
// have the same descriptor.
void add_embedding_layers(const ModelConfig& model, const ServingSettings& settings,
                          ModelLayers& found);

}  // namespace kiln
