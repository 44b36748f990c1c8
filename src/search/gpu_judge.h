#pragma once

#include <cstdint>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "cache/store.h"
#include "search/judge.h"
#include "tuner/supervisor.h"
#include "tuner/trial_compiler.h"

namespace kiln::search {

// A workload like `workload`, with other counts and lengths.
Json other_lengths(Json workload, std::mt19937_64& random);

// Runs programs, and compiles edited ones, in child processes.
class GpuJudge final : public Judge {
 public:
  GpuJudge(const Operation& operation, Json workload, const Target& target, int device,
           cache::Store& store, TimeLimits limits);

  int registers(const Config& config) { return build(config).registers; }

  Attempt measure(const Config& config, std::span<const Config> likely_next) override;
  TrialResult time(const Config& config) override;
  TrialResult audit(const Config& config) override;

 private:
  const CompiledConfig& build(const Config& config, std::span<const Config> beside = {});
  TrialResult run(const Config& config, const Json& workload, TrialMode mode);

  const Operation& operation_;
  Target target_;
  int device_;
  TimeLimits limits_;
  Json workload_;
  TrialCompiler compiler_;
  Supervisor supervisor_;
  std::map<Config, CompiledConfig> built_;
  std::mt19937_64 random_{std::random_device()()};
};

}  // namespace kiln::search
