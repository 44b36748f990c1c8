#include <memory>

#include "command_line.h"
#include "prewarm.h"

namespace kiln::cli {
namespace {

void add_deployment_flags(CLI::App& command, DeploymentOptions& deployment) {
  command
      .add_option("--arch", deployment.archs,
                  "Architectures, with commas or repeated (default: the GPU present, else sm_90a)")
      ->delimiter(',')
      ->allow_extra_args(false);
  ModelOptions& model = deployment.model;
  command.add_option("--tp", model.tensor_parallel, "The tensor-parallel size (default: 1)");
  command.add_option("--ep", model.expert_parallel, "The expert-parallel size (default: 1)");
  command.add_option("--page-size", model.page_size,
                     "Tokens in a KV page; 0: contiguous (default: 16, or 64 for MLA)");
  command.add_option("--dtype", model.dtype, "bf16 or fp16 (default: the model's)");
  command.add_option("--kv-dtype", model.kv_dtype,
                     "The dtype served, fp8_e4m3 or fp8_e5m2 (default: the model's)");
  command.add_flag_callback(
      "--batch-invariant", [&model] { model.batch_invariant = true; },
      "Warm the kernels whose bits do not depend on the batch");
  command.add_flag_callback(
      "--separate-shared-experts", [&model] { model.separate_shared_experts = true; },
      "Leave shared experts to the engine, as vLLM needs");
  command.add_flag_callback(
      "--gemm", [&model] { model.gemm = true; }, "Also warm the model's dense projections");
  command.add_option("--max-tokens", deployment.max_tokens, "Tokens in a batch (default: 8192)");
  command.add_option("--max-requests", deployment.max_requests,
                     "Requests in a batch (default: 1024)");
}

}  // namespace

void add_prewarm_command(CommandLine& line) {
  const auto flags = std::make_shared<PrewarmFlags>();
  CLI::App& command = *line.add_command(
      line.root(), "prewarm", "Fill the cache for a model or a deployment",
      [flags](const Options& options) { return prewarm_command(options, *flags); });
  command
      .add_option("FILE", line.options().input,
                  "A model's config.json or its folder, a deployment's .toml or a recorded .jsonl")
      ->required();
  add_deployment_flags(command, flags->deployment);

  CLI::Option* dry_run = command.add_flag("--dry-run", line.options().dry_run,
                                          "List the operations, and write nothing");
  command.add_flag("--strict", flags->strict, "Refuse a deployment with a layer that is unserved");
  command.add_option("--jobs", flags->jobs, "Compiles at a time (default: one for each core)");
  CLI::Option* shard =
      command.add_option("--shard", flags->shard, "I/N: do only the Ith of N parts, from 1");
  command.add_flag("--no-shipped", flags->no_shipped, "Adopt none of the shipped tuning records");

  CLI::Option* tune =
      command.add_flag("--tune", flags->tune, "Also tune the buckets without a record, on the GPU")
          ->excludes(dry_run);
  add_seconds(command, "--budget", flags->budget, "Seconds of tuning, for all operations")
      ->needs(tune);
  line.add_trial_options(command);
  command
      .add_option("--write-records", flags->write_records,
                  "Only write the cache's H100 tuning records to this file, in the shipped form")
      ->excludes(dry_run, tune, shard);
}

}  // namespace kiln::cli
