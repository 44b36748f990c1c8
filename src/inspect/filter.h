#pragma once

#include <string>
#include <vector>

#include "cache/entries.h"

namespace kiln::inspect {

// An entry must meet every condition. An empty member sets none.
struct Filter {
  std::string op;
  std::string compiler;            // "13.0", or "13" for any minor version
  std::vector<std::string> where;  // of the descriptor, each as "head_dim=128"

  // Of binaries only.
  std::string arch;
  std::string kernel;  // part of the entry name
  std::string key;     // a prefix

  // Of tuning records only.
  std::string gpu;  // part of the name
  std::string bucket;
};

// Drops what does not meet the filter. Throws KILN_INVALID_ARGUMENT for a malformed condition, and
// for a field that none of the descriptors has: a typing error would pass for an empty result.
void apply_filter(const Filter& filter, std::vector<cache::BinaryInfo>& binaries,
                  std::vector<cache::TuningRecord>& records);

// Whether a canonical descriptor meets `op` and `where`.
bool admits(const Filter& filter, const std::string& descriptor);

// By operation, descriptor, architecture and entry name.
void sort_for_reading(std::vector<cache::BinaryInfo>& binaries);

}  // namespace kiln::inspect
