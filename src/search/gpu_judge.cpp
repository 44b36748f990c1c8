#include "search/gpu_judge.h"

#include <algorithm>

#include "ops/edits.h"
#include "reference/problem.h"
#include "render/render.h"
#include "search/compile_apart.h"
#include "support/error.h"
#include "support/parallel.h"

namespace kiln::search {
namespace {

constexpr int kCompileLimitInTrials = 6;
constexpr std::size_t kMostDetailBytes = 4000;

// From half of it to one and a half times, but not itself. A single token or request stays one.
void move_length(Json& holder, const char* field, std::mt19937_64& random) {
  const std::int64_t length = holder.value(field, 0);
  if (length <= 1) return;
  const std::int64_t step = std::uniform_int_distribution<std::int64_t>(1, length / 2)(random);
  holder[field] = random() % 2 == 0 ? length + step : length - step;
}

}  // namespace

Json other_lengths(Json workload, std::mt19937_64& random) {
  if (workload.value("tokens", 0) == 1) workload["tokens"] = 2;
  move_length(workload, "tokens", random);
  if (!workload.contains("batch")) return workload;
  for (Json& requests : workload["batch"]) {
    const bool is_whole_prompt = requests.value("kv", -1) == requests.value("q", 1);
    for (const char* field : {"count", "q", "kv"}) move_length(requests, field, random);
    if (!requests.contains("kv")) continue;
    const Json q = requests.value("q", 1);
    if (is_whole_prompt || requests["kv"] < q) requests["kv"] = q;
  }
  return workload;
}

GpuJudge::GpuJudge(const Operation& operation, Json workload, const Target& target, int device,
                   cache::Store& store, TimeLimits limits)
    : operation_(operation),
      target_(target),
      device_(device),
      limits_(limits),
      workload_(std::move(workload)),
      compiler_(store, target),
      supervisor_(worker_command(device), limits) {}

const CompiledConfig& GpuJudge::build(const Config& config, std::span<const Config> beside) {
  if (const auto known = built_.find(config); known != built_.end()) return known->second;
  for (const KernelSpec& spec : operation_.kernels(config, target_)) {
    if (spec.generated.empty() || spec.generated[0].path != kWholeSource) continue;
    const std::string error =
        compile_apart(spec, target_, device_, kCompileLimitInTrials * limits_.trial);
    if (!error.empty()) return built_[config] = {.config = config, .error = error};
  }
  std::vector<ConfigRequest> requests = {{&operation_, config}};
  for (const Config& other : beside) {
    if (requests.size() < usable_cores() && !built_.contains(other)) {
      requests.push_back({&operation_, other});
    }
  }
  for (const CompiledConfig& compiled : compiler_.compile(requests)) {
    built_.emplace(compiled.config, compiled);
  }
  return built_.at(config);
}

TrialResult GpuJudge::run(const Config& config, const Json& workload, TrialMode mode) {
  const CompiledConfig& compiled = build(config);
  if (!compiled.error.empty()) return {.detail = compiled.error.substr(0, kMostDetailBytes)};
  Trial trial = compiled.trial(workload, mode);
  if (mode == TrialMode::kReplay) trial.seed = random_();
  return supervisor_.run(trial);
}

Attempt GpuJudge::measure(const Config& config, std::span<const Config> likely_next) {
  const CompiledConfig& compiled = build(config, likely_next);
  Attempt attempt{.config = config, .registers = compiled.registers, .detail = compiled.flaws()};
  if (compiled.error.empty() && !attempt.detail.empty()) return attempt;
  const TrialResult result = time(config);
  for (const Json& edit : config.value(kEditsField, Json::object())) {
    const std::string entry = edit.at("kernel");
    if (std::ranges::find(result.idle_kernels, entry) == result.idle_kernels.end()) continue;
    attempt.detail =
        fmt::format("the workload does not launch {}, so nothing checks its edit", entry);
    return attempt;
  }
  attempt.outcome = result.outcome;
  attempt.us = result.us;
  attempt.detail = result.detail;
  return attempt;
}

TrialResult GpuJudge::time(const Config& config) {
  return run(config, workload_, TrialMode::kTime);
}

TrialResult GpuJudge::audit(const Config& config) {
  TrialResult result = run(config, workload_, TrialMode::kReplay);
  std::vector<Json> workloads = edge_workloads(operation_);
  workloads.push_back(other_lengths(workload_, random_));
  for (const Json& workload : workloads) {
    if (!result.passed()) break;
    result = run(config, workload, TrialMode::kVerify);
    // The edges' own inputs are the same in every run.
    if (result.passed()) result = run(config, workload, TrialMode::kReplay);
    if (!result.passed()) result.detail = fmt::format("on {}: {}", workload.dump(), result.detail);
  }
  return result;
}

}  // namespace kiln::search
