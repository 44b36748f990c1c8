#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "ops/operation.h"

namespace kiln::search {

struct Replacement {
  std::size_t kernel = 0;  // of Program::kernels()
  std::string find;
  std::string replace;
};

// A config as a model reads and changes it. It refers to the operation and the target.
class Program {
 public:
  struct Source {
    std::string entry;
    std::string text;
  };

  Program(const Operation& operation, const Config& config, const Target& target,
          std::span<const std::string> idle_kernels);

  [[nodiscard]] const Config& tiles() const { return tiles_; }

  // Those that the workload launches, each once, with the config's edits.
  [[nodiscard]] const std::vector<Source>& kernels() const { return shown_; }

  // With other values for some tile fields, and the replacements made in turn. Throws
  // KILN_INVALID_ARGUMENT with what the model should do instead.
  [[nodiscard]] Config changed(const Json& tiles, std::span<const Replacement> replacements) const;

 private:
  const Operation& operation_;
  const Target& target_;
  Config tiles_;
  std::vector<KernelSpec> bases_;  // as the tile fields render them
  std::vector<Source> shown_;
  std::vector<std::size_t> base_of_shown_;
};

}  // namespace kiln::search
