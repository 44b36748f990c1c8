#pragma once

#include "deploy/layer.h"
#include "deploy/model_config.h"
#include "deploy/model_options.h"

namespace kiln {

// The keys in a block that the model's block-sparse layers select.
int sparse_block_size(const ModelConfig& model);

// Adds the operations that choose the keys of a layer, if it is sparse. `attention` is its
// own descriptor.
void add_indexer_layers(const ModelConfig& model, const Json& attention,
                        const ServingSettings& settings, ModelLayers& found);

}  // namespace kiln
