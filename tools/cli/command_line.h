#pragma once

#include <CLI/CLI.hpp>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <optional>

#include "commands.h"

namespace kiln::cli {

inline constexpr const char* kDescriptorHelp =
    "A descriptor: a JSON file, - for stdin, or the JSON text";

// The parser, to which each group of commands adds its own.
class CommandLine {
 public:
  // An action may own, through a shared_ptr, the variables of the flags that only it takes.
  using Action = std::function<Exit(const Options&)>;

  CommandLine();

  // Parses the words and runs the command that they name.
  Exit run(int argc, char** argv);

  CLI::App& root() { return app_; }
  CLI::App& cache_group() { return *cache_group_; }
  Options& options() { return options_; }

  // With --cache, --cache-layer, --cache-max-size and --json.
  CLI::App* add_command(CLI::App& parent, const char* name, const char* summary, Action action);
  // Also with a positional input and --arch.
  CLI::App* add_compiling_command(const char* name, const char* summary, Action action,
                                  const char* input = "DESC",
                                  const char* input_help = kDescriptorHelp);
  // --device and --time-limit.
  void add_trial_options(CLI::App& command);

 private:
  CLI::App app_{"Compiles, tunes and caches inference kernels for one deployment.", "kiln"};
  CLI::App* cache_group_;
  Options options_;
  std::map<CLI::App*, Action> actions_;
};

CLI::Option* add_seconds(CLI::App& command, const char* name, Seconds& value, const char* help);

// Takes a count of bytes, with a unit such as MB or GiB or without.
CLI::Option* add_size(CLI::App& command, const char* name, std::optional<std::int64_t>& bytes,
                      const char* help);

// For add_command's flags, where a command would otherwise ignore them.
void remove_options(CLI::App& command, std::initializer_list<const char*> names);

// For Option::check.
std::string refuse_empty_path(const std::string& path);

void add_prewarm_command(CommandLine& line);
void add_search_commands(CommandLine& line);
void add_cache_inspection_commands(CommandLine& line);
void add_cache_maintenance_commands(CommandLine& line);
void add_cache_bundle_commands(CommandLine& line);

}  // namespace kiln::cli
