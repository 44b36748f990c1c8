#pragma once

#include "deploy/layer.h"

namespace kiln {

// One rank's part of `whole`, which `field` names in the error if it does not divide evenly.
int divide_among(int whole, const char* field, int ranks);

// For heads that several others share: more ranks than heads hold a copy of one each.
int divide_or_replicate(int whole, const char* field, int ranks);

// What one GPU holds of a layer, in canonical descriptors, with an MoE's repacks among the
// companions. Throws if the layer does not divide so, or if a descriptor is refused.
//
// Heads divide by `tensor_parallel`. Experts divide by `expert_parallel`, and their width by what
// that leaves of `tensor_parallel`.
Layer gpu_share(const Layer& layer, int tensor_parallel, int expert_parallel);

}  // namespace kiln
