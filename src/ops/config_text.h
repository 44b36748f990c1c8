// Configs, as people read them.
#pragma once

#include <string>
#include <string_view>

#include "ops/operation.h"

namespace kiln {

// "stages=3". Edits are named by their kernels, as "edits=attention_decode".
std::string field_text(std::string_view name, const Json& value);

// The fields that differ from `base`, as "block_n=64 stages=3", or else "best guess".
std::string config_changes(const Config& config, const Config& base);

}  // namespace kiln
