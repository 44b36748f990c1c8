#include "tuner/trial_compiler.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "compiler/compiler.h"
#include "reference/problem.h"
#include "render/render.h"
#include "support/error.h"
#include "support/parallel.h"
#include "tuner/cold_timer.h"

namespace kiln {
namespace {

std::vector<KernelSpec> harness_kernels(const Operation& operation) {
  std::vector<KernelSpec> specs = reference_kernels(operation);
  specs.push_back(ColdTimer::flush_spec());
  return specs;
}

}  // namespace

std::string CompiledConfig::flaws() const {
  std::vector<std::string> flaws;
  if (spill_bytes > 0) flaws.push_back(fmt::format("spills {} B", spill_bytes));
  if (serialised) flaws.emplace_back("serialised wgmma");
  return fmt::to_string(fmt::join(flaws, ", "));
}

Trial CompiledConfig::trial(const Json& workload, TrialMode mode) const {
  return {.descriptor = descriptor,
          .workload = workload,
          .config = config,
          .mode = mode,
          .binaries = binaries};
}

TrialCompiler::TrialCompiler(cache::Store& store, Target target)
    : provider_(store), target_(std::move(target)) {}

std::vector<const TrialCompiler::Build*> TrialCompiler::find_or_queue(
    const std::vector<KernelSpec>& specs, const Operation& operation) {
  std::vector<const Build*> builds;
  for (const KernelSpec& spec : specs) {
    const auto [entry, is_new] = builds_.try_emplace(binary_key(render(spec), target_.arch));
    if (is_new) {
      entry->second = {.spec = spec, .descriptor = operation.descriptor()};
      queued_.push_back(&entry->second);
    }
    builds.push_back(&entry->second);
  }
  return builds;
}

void TrialCompiler::build_queued() {
  const std::vector<Build*> queued = std::exchange(queued_, {});
  parallel_for(queued.size(), [&](std::size_t i) {
    Build& build = *queued[i];
    try {
      build.binary = provider_.provide({&build.spec, 1}, target_, build.descriptor).binaries.at(0);
    } catch (const Error& error) {
      build.error = error.what();
    }
  });
}

std::vector<CompiledConfig> TrialCompiler::compile(std::span<const ConfigRequest> requests) {
  std::vector<CompiledConfig> results(requests.size());
  std::vector<std::vector<const Build*>> own(requests.size());
  std::vector<std::vector<const Build*>> harness(requests.size());
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const auto& [operation, config] = requests[i];
    results[i] = {.descriptor = operation->descriptor(), .config = config};
    try {
      own[i] = find_or_queue(operation->kernels(config, target_), *operation);
      harness[i] = find_or_queue(harness_kernels(*operation), *operation);
    } catch (const Error& error) {
      results[i].legal = error.status() != KILN_INVALID_ARGUMENT;
      results[i].error = error.what();
    }
  }
  build_queued();

  for (std::size_t i = 0; i < requests.size(); ++i) {
    CompiledConfig& result = results[i];
    const auto attach = [&](const Build* build) {
      result.binaries.push_back(&build->binary);
      if (result.error.empty()) result.error = build->error;
    };
    for (const Build* build : own[i]) {
      attach(build);
      result.registers = std::max(result.registers, build->binary.registers);
      result.spill_bytes += build->binary.spill_bytes;
      result.serialised |= build->binary.serialised;
    }
    for (const Build* build : harness[i]) attach(build);
  }
  return results;
}

}  // namespace kiln
