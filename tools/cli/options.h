#pragma once

#include <string>

#include "tuner/supervisor.h"

namespace kiln::cli {

// The flags that the commands share, parsed.
struct Options {
  std::string input;                      // the positional argument
  std::string cache;                      // empty: the default
  std::vector<std::string> cache_layers;  // empty: the environment's
  std::optional<std::int64_t> cache_max_bytes;
  std::string arch;  // empty: the GPU's
  bool json = false;

  std::string kernel;
  std::string config;
  std::string bucket;
  bool all_candidates = false;

  int device = 0;
  TimeLimits limits;
  bool edge_only = false;
  Seconds budget{60};
  bool force = false;
  std::string filter;
  bool profile = false;

  bool dry_run = false;
  bool compile_only = false;
};

}  // namespace kiln::cli
