#include "ops/config_text.h"

#include <fmt/ranges.h>

#include <vector>

#include "ops/edits.h"

namespace kiln {
namespace {

std::string unquoted(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

}  // namespace

std::string field_text(std::string_view name, const Json& value) {
  if (name != kEditsField) return fmt::format("{}={}", name, unquoted(value));
  std::vector<std::string> kernels;
  for (const Json& edit : value) {
    kernels.push_back(edit.contains("kernel") ? unquoted(edit["kernel"]) : "?");
  }
  return fmt::format("{}={}", name, fmt::join(kernels, ","));
}

std::string config_changes(const Config& config, const Config& base) {
  std::vector<std::string> changes;
  for (const auto& [key, value] : config.items()) {
    if (!base.contains(key) || base[key] != value) changes.push_back(field_text(key, value));
  }
  return changes.empty() ? "best guess" : fmt::to_string(fmt::join(changes, " "));
}

}  // namespace kiln
