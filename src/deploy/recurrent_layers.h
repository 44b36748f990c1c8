#pragma once

#include <optional>
#include <string_view>

#include "deploy/layer.h"
#include "deploy/model_config.h"
#include "deploy/model_options.h"

namespace kiln {

// The layers of `type`, if they carry a state from token to token in a way that Kiln knows. Types
// are vague ("linear_attention" covers delta rules and Mamba), so the model's sizes decide. Throws
// KILN_UNSUPPORTED for a variant that Kiln knows and cannot serve.
std::optional<Layer> recurrent_layer(const ModelConfig& model, std::string_view type,
                                     const ServingSettings& settings);

}  // namespace kiln
