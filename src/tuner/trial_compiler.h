#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "ops/operation.h"
#include "runtime/kernel_provider.h"
#include "tuner/trial.h"

namespace kiln {

struct ConfigRequest {
  const Operation* operation = nullptr;
  Config config;
};

// It points into the TrialCompiler that made it.
struct CompiledConfig {
  Json descriptor;
  Config config;
  std::vector<const KernelBinary*> binaries;  // its own kernels first
  int registers = 0;                          // the most of any of its own
  int spill_bytes = 0;
  bool serialised = false;
  bool legal = true;
  std::string error;  // why it is illegal, or does not compile

  // As "spills 16 B, serialised wgmma"; empty for a clean build.
  [[nodiscard]] std::string flaws() const;
  [[nodiscard]] Trial trial(const Json& workload, TrialMode mode) const;
};

// Compiles all that trials need ahead of them, and holds it: the cache may be unwritable.
class TrialCompiler {
 public:
  TrialCompiler(cache::Store& store, Target target);

  // One result for each request. Kernels compile in parallel, and one that fails stops no other.
  std::vector<CompiledConfig> compile(std::span<const ConfigRequest> requests);

 private:
  struct Build {
    KernelSpec spec;
    Json descriptor;
    KernelBinary binary;
    std::string error;
  };

  std::vector<const Build*> find_or_queue(const std::vector<KernelSpec>& specs,
                                          const Operation& operation);
  void build_queued();

  KernelProvider provider_;
  Target target_;
  std::map<std::string, Build> builds_;  // by binary key
  std::vector<Build*> queued_;
};

}  // namespace kiln
