#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "driver/context.h"
#include "driver/module.h"
#include "driver/resources.h"
#include "reference/problem.h"
#include "tuner/cold_timer.h"
#include "tuner/trial.h"

namespace kiln {

// Runs configs on one problem at a time, in this process. A faulty kernel ends its context.
class Testbed {
 public:
  explicit Testbed(int device);

  // Every kernel must be added before it is needed: nothing is compiled here.
  void add_binary(const std::string& key, std::string code);

  Work build_problem(const Json& descriptor, const Json& workload);

  // Computes the reference's answer now, rather than within the first trial's time limit.
  void run_reference();

  TrialResult run_trial(const Config& config, TrialMode mode, std::uint64_t seed = 0);

  // Launches the config's kernels once and waits for them, for a profiler.
  void run_unchecked(const Config& config);

 private:
  Kernel load(const KernelSpec& spec);
  std::unique_ptr<Launcher> make_launcher(const Config& config);
  void poison();
  void enqueue(const Launcher& launcher) const;
  Graph capture(const Launcher& launcher) const;
  TrialResult verify(const std::string& when);
  TrialResult replay_redrawn(const Launcher& launcher, std::uint64_t seed);
  std::vector<std::string> idle_kernels(const Config& config, const Launcher& launcher);
  TrialResult time(const Launcher& launcher);

  int device_;
  Target target_;
  ContextScope context_;
  OwnedStream stream_;
  std::map<std::string, std::string> code_by_key_;
  std::map<std::string, Module> modules_;
  std::optional<ColdTimer> timer_;
  std::unique_ptr<Operation> operation_;
  std::unique_ptr<Problem> problem_;
  DeviceBuffer workspace_;
  std::uint64_t redraws_ = 0;
};

}  // namespace kiln
