// `kiln search` and the commands under it.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "chat_client.h"
#include "commands.h"
#include "search/tree.h"

namespace kiln::cli {

struct SearchFlags {
  std::string workload;  // as read_json takes it
  bool has_budget = false;
  std::optional<std::size_t> evaluations;
  std::size_t patience = 5;
  std::vector<std::string> varied;
  Endpoint endpoint;
  std::string model_options;

  std::string file;
  std::optional<std::size_t> attempt;
  std::size_t most = 10'000;
};

// On the GPU.
Exit search_command(const Options& options, const SearchFlags& flags);
Exit search_try_command(const Options& options, const SearchFlags& flags);

// On the cache alone.
Exit search_show_command(const Options& options, const SearchFlags& flags);
Exit search_space_command(const Options& options, const SearchFlags& flags);
Exit search_adopt_command(const Options& options, const SearchFlags& flags);
Exit search_undo_command(const Options& options, const SearchFlags& flags);
Exit search_forget_command(const Options& options, const SearchFlags& flags);

// Its number, its time or failure, its differences from the best guess and the gate's verdict.
std::string attempt_line(const search::Tree& tree, std::size_t attempt);

}  // namespace kiln::cli
