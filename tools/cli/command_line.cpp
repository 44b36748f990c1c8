#include "command_line.h"

#include <fmt/ranges.h>

#include <span>

#include "support/error.h"

namespace kiln::cli {
namespace {

// CLI11 would say only that a command is required, or that the word was not expected.
void check_command_names(const CLI::App& app, std::span<char*> words) {
  const std::vector<const CLI::App*> commands = app.get_subcommands({});
  if (commands.empty() || words.empty() || *words.front() == '-') return;
  if (app.get_option_no_throw("DESC") != nullptr) return;
  std::vector<std::string> names;
  for (const CLI::App* command : commands) {
    if (command->get_name() == words.front())
      return check_command_names(*command, words.subspan(1));
    if (!command->get_group().empty()) names.push_back(command->get_name());
  }
  fail(KILN_INVALID_ARGUMENT, "\"{}\" is not a {} command; use one of {}", words.front(),
       app.get_name(), fmt::join(names, ", "));
}

}  // namespace

CommandLine::CommandLine()
    : cache_group_(
          app_.add_subcommand("cache", "Inspect and maintain the cache")->require_subcommand(1)) {
  app_.set_version_flag("--version", "kiln " KILN_VERSION);
  app_.require_subcommand(0, 1);
}

Exit CommandLine::run(int argc, char** argv) {
  if (argc > 1) check_command_names(app_, {argv + 1, argv + argc});
  try {
    app_.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app_.exit(error) == 0 ? Exit::kDone : Exit::kBadInput;
  }
  for (const auto& [command, action] : actions_) {
    if (command->parsed() && command->get_subcommands().empty()) return action(options_);
  }
  fmt::print(stderr, "{}", app_.help());
  return Exit::kBadInput;
}

CLI::App* CommandLine::add_command(CLI::App& parent, const char* name, const char* summary,
                                   Action action) {
  CLI::App* command = parent.add_subcommand(name, summary);
  command
      ->add_option("--cache", options_.cache,
                   "The cache file (default: $KILN_CACHE, else the XDG cache folder)")
      ->check(refuse_empty_path);
  command
      ->add_option("--cache-layer", options_.cache_layers,
                   "A read-only cache to search next; repeatable (default: $KILN_CACHE_LAYERS)")
      ->allow_extra_args(false)
      ->check(refuse_empty_path);
  add_size(*command, "--cache-max-size", options_.cache_max_bytes,
           "Evict binaries beyond this size; 0: never (default: $KILN_CACHE_MAX_BYTES, else 0)");
  command->add_flag("--json", options_.json, "Print one JSON object");
  actions_[command] = std::move(action);
  return command;
}

CLI::App* CommandLine::add_compiling_command(const char* name, const char* summary, Action action,
                                             const char* input, const char* input_help) {
  CLI::App* command = add_command(app_, name, summary, std::move(action));
  command->add_option(input, options_.input, input_help)->required();
  command->add_option("--arch", options_.arch,
                      "The architecture (default: the GPU present, else sm_90a)");
  return command;
}

CLI::Option* add_seconds(CLI::App& command, const char* name, Seconds& value, const char* help) {
  const auto assign = [&value, name](double seconds) {
    if (!(seconds > 0)) throw CLI::ValidationError(name, "give a positive number of seconds");
    value = Seconds(seconds);
  };
  return command.add_option_function<double>(name, assign, help)
      ->default_str(fmt::to_string(value.count()));
}

CLI::Option* add_size(CLI::App& command, const char* name, std::optional<std::int64_t>& bytes,
                      const char* help) {
  return command.add_option(name, bytes, help)->transform(CLI::AsSizeValue(/*kb_is_1000=*/true));
}

void remove_options(CLI::App& command, std::initializer_list<const char*> names) {
  for (const char* name : names) command.remove_option(command.get_option(name));
}

std::string refuse_empty_path(const std::string& path) {
  return path.empty() ? "the path is empty; name a file" : "";
}

void CommandLine::add_trial_options(CLI::App& command) {
  command.add_option("--device", options_.device, "The GPU's index")->capture_default_str();
  add_seconds(command, "--time-limit", options_.limits.trial,
              "Seconds after which a trial counts as hung");
}

}  // namespace kiln::cli
