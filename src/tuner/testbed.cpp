#include "tuner/testbed.h"

#include <algorithm>
#include <utility>

#include "compiler/compiler.h"
#include "driver/capture.h"
#include "render/render.h"
#include "support/error.h"

namespace kiln {

Testbed::Testbed(int device) : device_(device), target_(device_target(device)), context_(device) {}

void Testbed::add_binary(const std::string& key, std::string code) {
  code_by_key_.insert({key, std::move(code)});
}

Kernel Testbed::load(const KernelSpec& spec) {
  const std::string key = binary_key(render(spec), target_.arch);
  const auto code = code_by_key_.find(key);
  if (code == code_by_key_.end()) {
    fail(KILN_INTERNAL_ERROR,
         "no binary was given for {}: are libkiln and the kiln executable of one build?",
         spec.entry);
  }
  return modules_.try_emplace(key + spec.entry, code->second.data(), spec).first->second.kernel();
}

Work Testbed::build_problem(const Json& descriptor, const Json& workload) {
  // Two problems need not fit in memory together.
  workspace_ = {};
  problem_.reset();
  operation_ = make_operation(descriptor);
  problem_ =
      make_problem(*operation_, workload, [this](const KernelSpec& spec) { return load(spec); });
  const Limits batch = operation_->validate(problem_->args(), device_);
  workspace_ = DeviceBuffer(operation_->workspace_bytes(batch, target_));
  redraws_ = 0;
  return problem_->work();
}

void Testbed::run_reference() {
  problem_->poison_outputs(stream_.handle());
  static_cast<void>(problem_->verify(stream_.handle()));
}

std::unique_ptr<Launcher> Testbed::make_launcher(const Config& config) {
  std::vector<Kernel> kernels;
  for (const KernelSpec& spec : operation_->kernels(config, target_)) kernels.push_back(load(spec));
  return operation_->launcher(config, kernels, target_);
}

void Testbed::poison() {
  workspace_.fill(0xFF, stream_.handle());
  problem_->poison_outputs(stream_.handle());
}

void Testbed::enqueue(const Launcher& launcher) const {
  launcher.launch(problem_->args(), workspace_.address(),
                  {.handle = stream_.handle(), .dependent_launch = has_dependent_launch(target_)});
}

Graph Testbed::capture(const Launcher& launcher) const {
  return {stream_.handle(), [&] { enqueue(launcher); }};
}

TrialResult Testbed::verify(const std::string& when) {
  const Verdict verdict = problem_->verify(stream_.handle());
  return {.outcome = verdict.passed ? Outcome::kPassed : Outcome::kWrong,
          .worst_row_error = verdict.worst_row_error,
          .detail = verdict.passed ? "" : when + verdict.detail};
}

TrialResult Testbed::replay_redrawn(const Launcher& launcher, std::uint64_t seed) {
  const Graph graph = capture(launcher);
  // The second replay meets the workspace as the first left it.
  poison();
  graph.launch(stream_.handle());
  stream_.synchronize();
  problem_->redraw(seed, stream_.handle());
  problem_->poison_outputs(stream_.handle());
  graph.launch(stream_.handle());
  return verify(fmt::format("after redraw {}: ", seed));
}

TrialResult Testbed::time(const Launcher& launcher) {
  if (!timer_) timer_.emplace(load(ColdTimer::flush_spec()), stream_.handle());
  const Graph graph = capture(launcher);
  poison();
  const double us = timer_->median_us(graph);
  // Work done in place has piled up. One more replay meets the workspace as the others left it.
  problem_->poison_outputs(stream_.handle());
  graph.launch(stream_.handle());
  TrialResult result = verify("after the timed replays: ");
  result.us = us;
  return result;
}

std::vector<std::string> Testbed::idle_kernels(const Config& config, const Launcher& launcher) {
  const std::vector<CUfunction> launched =
      launched_functions(capture_graph(stream_.handle(), [&] { enqueue(launcher); }));
  std::map<std::string, bool> is_launched;
  for (const KernelSpec& spec : operation_->kernels(config, target_)) {
    is_launched[spec.entry] |= std::ranges::find(launched, load(spec).function) != launched.end();
  }
  std::vector<std::string> idle;
  for (const auto& [entry, was_launched] : is_launched) {
    if (!was_launched) idle.push_back(entry);
  }
  return idle;
}

TrialResult Testbed::run_trial(const Config& config, TrialMode mode, std::uint64_t seed) {
  const std::unique_ptr<Launcher> launcher = make_launcher(config);
  if (mode == TrialMode::kReplay) return replay_redrawn(*launcher, seed != 0 ? seed : ++redraws_);
  poison();
  enqueue(*launcher);
  TrialResult result = verify("");
  if (mode != TrialMode::kTime || !result.passed()) return result;
  result = time(*launcher);
  result.idle_kernels = idle_kernels(config, *launcher);
  return result;
}

void Testbed::run_unchecked(const Config& config) {
  const std::unique_ptr<Launcher> launcher = make_launcher(config);
  workspace_.fill(0xFF, stream_.handle());
  enqueue(*launcher);
  stream_.synchronize();
}

}  // namespace kiln
