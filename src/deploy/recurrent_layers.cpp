#include "deploy/recurrent_layers.h"

#include <initializer_list>

#include "deploy/delta_rule_layer.h"
#include "deploy/mamba_layer.h"

namespace kiln {
namespace {

// Finds nothing unless the model has the sizes of its own kind of layer.
using Reader = std::optional<Layer> (*)(const ModelConfig&, const ServingSettings&);

constexpr std::initializer_list<Reader> kReaders = {delta_rule_layer, mamba_layer, conv_layer};

bool is_recurrent(std::string_view type) {
  return type == "linear_attention" || type == "state_space" || type == "mamba" || type == "conv";
}

}  // namespace

std::optional<Layer> recurrent_layer(const ModelConfig& model, std::string_view type,
                                     const ServingSettings& settings) {
  if (!is_recurrent(type)) return std::nullopt;
  for (const Reader reader : kReaders) {
    if (std::optional<Layer> layer = reader(model, settings)) return layer;
  }
  return std::nullopt;
}

}  // namespace kiln
