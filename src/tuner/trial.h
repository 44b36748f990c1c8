#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ops/operation.h"
#include "reference/problem.h"
#include "runtime/kernel_provider.h"
#include "support/json.h"

namespace kiln {

enum class TrialMode : std::uint8_t {
  kVerify,  // one run, compared with the reference
  kReplay,  // capture a graph, redraw the inputs, replay it and compare
  kTime,    // verify, time a graph's replays with a cold L2, and verify again
};

// One config on one workload.
struct Trial {
  Json descriptor;
  Json workload;
  Config config;
  TrialMode mode = TrialMode::kVerify;
  std::vector<const KernelBinary*> binaries;  // all that it launches, the reference's included
  std::uint64_t seed = 0;  // of kReplay's inputs; 0 takes the next of a fixed series
};

enum class Outcome : std::uint8_t {
  kNotRun,  // which says nothing of the config
  kPassed,
  kWrong,
  kFailed,  // a CUDA error, a crash or a hang
};

struct TrialResult {
  Outcome outcome = Outcome::kNotRun;
  double us = 0;  // under kTime
  double worst_row_error = 0;
  std::string detail;  // why it did not pass
  Work work;
  std::vector<std::string> idle_kernels;  // under kTime: the entries that it did not launch

  [[nodiscard]] bool passed() const { return outcome == Outcome::kPassed; }
};

NLOHMANN_JSON_SERIALIZE_ENUM(TrialMode, {{TrialMode::kVerify, "verify"},
                                         {TrialMode::kReplay, "replay"},
                                         {TrialMode::kTime, "time"}})

NLOHMANN_JSON_SERIALIZE_ENUM(Outcome, {{Outcome::kNotRun, "not run"},
                                       {Outcome::kPassed, "passed"},
                                       {Outcome::kWrong, "wrong"},
                                       {Outcome::kFailed, "failed"}})

}  // namespace kiln
