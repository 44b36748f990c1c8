#pragma once

#include <optional>
#include <string>
#include <vector>

#include "deploy/model_config.h"
#include "deploy/model_options.h"
#include "support/json.h"

namespace kiln {

struct ModelPlan {
  // As one GPU holds them, canonical and distinct: recurrent layers, each kind of attention, the
  // MoE layers, then append, merge and repack.
  std::vector<Json> descriptors;
  // The layers without a descriptor. An engine can run them elsewhere and still use the others.
  std::vector<std::string> unserved;
  std::vector<std::string> notes;
  std::optional<double> attention_scale;
};

// Throws KILN_INVALID_ARGUMENT for a malformed field, or for parallel sizes that do not fit.
ModelPlan plan_model(const ModelConfig& model, const ModelOptions& options);

}  // namespace kiln
