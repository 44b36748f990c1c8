#include <cstdio>
#include <stdexcept>

#include "command_line.h"
#include "explain_options.h"
#include "search/compile_apart.h"
#include "support/error.h"
#include "tuner/worker.h"

namespace kiln::cli {
namespace {

void add_compiling_commands(CommandLine& line) {
  Options& options = line.options();
  line.add_compiling_command("supported", "Say whether Kiln can serve a descriptor",
                             supported_command);

  CLI::App* render = line.add_compiling_command("render", "Print the CUDA source", render_command);
  render->add_option("--kernel", options.kernel, "Only the kernels with this entry name");
  render->add_option("--bucket", options.bucket, "Only the kernels of this bucket");
  render->add_option("--config", options.config, "Tile parameters, merged over the best guess");

  CLI::App* compile = line.add_compiling_command(
      "compile", "Compile the kernels that serving needs", compile_command);
  compile->add_flag("--all-candidates", options.all_candidates, "Also every tuning candidate");
}

void add_explain_command(CommandLine& line) {
  const auto drawing = std::make_shared<ExplainOptions>();
  CLI::App* explain = line.add_command(
      line.root(), "explain", "Show how expressions compile, and draw a mask's tiles",
      [drawing](const Options& options) { return explain_command(options, *drawing); });
  const CLI::Range lengths(1, ExplainOptions::kLongest);
  explain->add_option("DESC", line.options().input, kDescriptorHelp)->required();
  explain->add_option("--q-len", drawing->q_len, "Queries to draw (default: --kv-len)")
      ->check(lengths);
  explain->add_option("--kv-len", drawing->kv_len, "Keys to draw")
      ->check(lengths)
      ->capture_default_str();
  explain->add_option("--tile", drawing->tile, "Queries and keys in a tile")
      ->check(lengths)
      ->capture_default_str();
  explain->add_option("--head", drawing->head, "The query head to draw")->capture_default_str();
  explain->add_option("--input", drawing->inputs, "NAME=JSON: a number, or nested lists of them")
      ->allow_extra_args(false);
}

void add_gpu_commands(CommandLine& line) {
  Options& options = line.options();
  CLI::App* check =
      line.add_compiling_command("check", "Compare with the reference, on the GPU", check_command);
  check->add_flag("--all-candidates", options.all_candidates, "Also every tuning candidate");
  check->add_flag("--edge-only", options.edge_only, "Skip the buckets' large workloads");
  line.add_trial_options(*check);

  CLI::App* tune =
      line.add_compiling_command("tune", "Record each bucket's fastest config", tune_command);
  add_seconds(*tune, "--budget", options.budget, "Seconds to share among the buckets");
  tune->add_flag("--force", options.force, "Also tune the buckets that have a record");
  line.add_trial_options(*tune);

  CLI::App* bench =
      line.add_compiling_command("bench", "Time workloads on the GPU", bench_command, "WORKLOADS",
                                 "A list of rows: a JSON file, - for stdin, or the JSON text");
  bench->add_option("--filter", options.filter, "Only rows whose name matches this regex");
  bench->add_flag("--candidates", options.all_candidates, "Time every candidate of the bucket");
  CLI::Option* profile = bench->add_flag("--profile", options.profile,
                                         "Run each once in this process, unchecked and untimed");
  bench->add_flag("--dry-run", options.dry_run, "Compile and list the trials; needs no GPU")
      ->excludes(profile);
  line.add_trial_options(*bench);
}

// What the tuner starts for its trials. It has no group, which hides it from the help.
void add_worker_command(CommandLine& line) {
  const auto serve = [](const Options& options) {
    return static_cast<Exit>(options.compile_only ? search::serve_as_compiler()
                                                  : serve_as_worker(options.device));
  };
  CLI::App* worker = line.add_command(line.root(), "worker", "", serve)->group("");
  worker->add_option("--device", line.options().device);
  worker->add_flag("--compile", line.options().compile_only);
}

Exit run(int argc, char** argv) {
  CommandLine line;
  add_prewarm_command(line);
  add_compiling_commands(line);
  add_explain_command(line);
  add_gpu_commands(line);
  add_search_commands(line);
  add_cache_inspection_commands(line);
  add_cache_maintenance_commands(line);
  add_cache_bundle_commands(line);
  line.add_command(line.root(), "doctor", "Check the driver, NVRTC, GPU and cache", doctor_command);
  add_worker_command(line);
  return line.run(argc, argv);
}

Exit exit_for(const std::exception& exception) {
  const auto* error = dynamic_cast<const Error*>(&exception);
  const bool bad_input = error != nullptr && (error->status() == KILN_INVALID_ARGUMENT ||
                                              error->status() == KILN_UNSUPPORTED);
  return bad_input ? Exit::kBadInput : Exit::kFailed;
}

}  // namespace
}  // namespace kiln::cli

int main(int argc, char** argv) {
  // Results appear as they come, even through a pipe that a time limit may cut.
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
  try {
    const int status = static_cast<int>(kiln::cli::run(argc, argv));
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
      throw std::runtime_error("cannot write to stdout, so output was lost; is the disk full?");
    }
    return status;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "kiln: %s\n", error.what());
    return static_cast<int>(kiln::cli::exit_for(error));
  }
}
