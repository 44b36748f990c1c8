#include <memory>

#include "command_line.h"
#include "search.h"

namespace kiln::cli {
namespace {

using SearchAction = Exit (*)(const Options&, const SearchFlags&);

class SearchCommands {
 public:
  explicit SearchCommands(CommandLine& line) : line_(line) {}

  SearchFlags& flags() { return *flags_; }

  CLI::App* add(CLI::App& parent, const char* name, const char* summary, SearchAction action) {
    CLI::App* command = line_.add_command(
        parent, name, summary,
        [flags = flags_, action](const Options& options) { return action(options, *flags); });
    command->add_option("DESC", line_.options().input, kDescriptorHelp)->required();
    command->add_option("--bucket", line_.options().bucket, "Only this bucket");
    return command;
  }

  void add_gpu_flags(CLI::App& command) {
    command.add_option("--workload", flags_->workload,
                       "The batch to time, as in a bench row; it chooses the bucket");
    line_.add_trial_options(command);
  }

  CLI::Option* add_vary_flag(CLI::App& command) {
    return command
        .add_option("--vary", flags_->varied, "Only these tile fields, with commas between")
        ->delimiter(',')
        ->allow_extra_args(false);
  }

 private:
  CommandLine& line_;
  std::shared_ptr<SearchFlags> flags_ = std::make_shared<SearchFlags>();
};

void add_budget_flags(CLI::App& search, Options& options, SearchFlags& flags) {
  add_seconds(search, "--budget", options.budget, "Seconds to share among the buckets")
      ->each([&flags](const std::string&) { flags.has_budget = true; });
  search
      .add_option("--evaluations", flags.evaluations,
                  "The most new attempts in each bucket; alone, it lifts --budget")
      ->check(CLI::NonNegativeNumber);
  search
      .add_option("--patience", flags.patience,
                  "Attempts in a row without a gain that close a plan")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
}

void add_model_flags(CLI::App& search, SearchFlags& flags) {
  CLI::Option* endpoint = search.add_option(
      "--endpoint", flags.endpoint.url,
      "Ask a language model at this OpenAI-compatible URL; its key is $KILN_SEARCH_API_KEY");
  CLI::Option* model = search.add_option("--model", flags.endpoint.model, "That model's name");
  endpoint->needs(model)->check(
      [](const std::string& url) { return url.empty() ? "give a URL" : ""; });
  model->needs(endpoint);
  search.add_option("--model-options", flags.model_options, "JSON to merge into each request")
      ->needs(endpoint);
  add_seconds(search, "--model-time-limit", flags.endpoint.time_limit,
              "Seconds to wait for a reply")
      ->needs(endpoint);
}

}  // namespace

void add_search_commands(CommandLine& line) {
  Options& options = line.options();
  SearchCommands commands(line);
  SearchFlags& flags = commands.flags();
  flags.endpoint.key = take_api_key();

  CLI::App& search = *commands.add(line.root(), "search",
                                   "Look for faster kernels than tuning finds", search_command);
  search.require_subcommand(0, 1)->get_option("DESC")->required(false);
  add_budget_flags(search, options, flags);
  add_model_flags(search, flags);
  commands.add_gpu_flags(search);
  commands.add_vary_flag(search)->excludes("--endpoint");

  CLI::App* attempt =
      commands.add(search, "try", "Check and time a kernel edited by hand", search_try_command);
  attempt->add_option("FILE", flags.file, "What `kiln render` printed, edited")->required();
  attempt->add_option("--config", options.config, "The one that `kiln render` was given");
  commands.add_gpu_flags(*attempt);

  for (CLI::App* command :
       {commands.add(search, "show", "Print the tree of plans, or one attempt",
                     search_show_command),
        commands.add(search, "adopt", "Serve the edits that won", search_adopt_command)}) {
    command->add_option("--attempt", flags.attempt, "Only this attempt of --bucket")
        ->check(CLI::NonNegativeNumber)
        ->needs("--bucket");
  }
  commands.add(search, "undo", "Serve what the last adoption replaced", search_undo_command);
  commands.add(search, "forget", "Remove the trees; what serves stays", search_forget_command);

  CLI::App* space = commands.add(search, "space", "List a bucket's tile configs as a bench row",
                                 search_space_command);
  space->get_option("--bucket")->required();
  commands.add_vary_flag(*space);
  space->add_option("--arch", options.arch,
                    "The architecture (default: the GPU present, else sm_90a)");
  space->add_option("--most", flags.most, "The most to list")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
}

}  // namespace kiln::cli
