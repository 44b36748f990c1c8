#pragma once

#include <functional>
#include <string>
#include <vector>

#include "support/json.h"

namespace kiln {

// One kind of a model's layers, whole: not yet divided among GPUs, nor validated.
struct Layer {
  std::string name;  // for messages, as "sliding-window attention"
  std::vector<Json> operations;
  std::vector<Json> companions;  // appends and merges, of no use without the operations
  std::string checkpoint;        // of an MoE's repacks; empty if it needs none
  // In place of `operations`, for a layer with a rule of its own: what each of `ranks` GPUs holds.
  // Throws KILN_INVALID_ARGUMENT if it does not divide so.
  std::function<std::vector<Json>(int ranks)> divide;
};

// What the readers of a config find.
struct ModelLayers {
  std::vector<Layer> layers;
  std::vector<std::string> unserved;  // each names what is left out, and the field that shows it
  std::vector<std::string> notes;     // what an engine must do itself, and what was assumed
};

}  // namespace kiln
