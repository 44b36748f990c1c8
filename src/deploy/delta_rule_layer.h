#pragma once

#include <optional>

#include "deploy/layer.h"
#include "deploy/model_config.h"
#include "deploy/model_options.h"

namespace kiln {

// The model's KDA or Gated DeltaNet layer, with its convolution and output norm, if it has the
// sizes of one. Throws KILN_UNSUPPORTED for a variant that Kiln cannot serve.
std::optional<Layer> delta_rule_layer(const ModelConfig& model, const ServingSettings& settings);

}  // namespace kiln
