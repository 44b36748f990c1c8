#pragma once

#include <optional>

#include "deploy/layer.h"
#include "deploy/model_config.h"
#include "deploy/model_options.h"

namespace kiln {

// A Mamba mixer's convolution and scan, if the model states their sizes.
std::optional<Layer> mamba_layer(const ModelConfig& model, const ServingSettings& settings);

// LFM's layers, whose convolution is all that they carry from token to token.
std::optional<Layer> conv_layer(const ModelConfig& model, const ServingSettings& settings);

}  // namespace kiln
