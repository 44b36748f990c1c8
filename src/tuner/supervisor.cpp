#include "tuner/supervisor.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <filesystem>
#include <utility>

#include "support/error.h"
#include "tuner/protocol.h"

namespace kiln {
namespace {

// lib/libkiln.so, or a program in bin/ that links Kiln statically.
std::filesystem::path own_image() {
  Dl_info info;
  link_map* image = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_image), &info, reinterpret_cast<void**>(&image),
          RTLD_DL_LINKMAP);
  const bool is_library = image != nullptr && *image->l_name != '\0';
  return std::filesystem::weakly_canonical(is_library ? image->l_name : "/proc/self/exe");
}

Json receive_reply(ChildProcess& worker, Deadline deadline, Seconds limit) {
  std::string line;
  switch (worker.channel().receive(line, deadline)) {
    case Channel::Status::kTimedOut:
      fail(KILN_INTERNAL_ERROR, "timed out after {:.3g} s", limit.count());
    case Channel::Status::kClosed:
      fail(KILN_INTERNAL_ERROR, "the worker {}", worker.stop());
    case Channel::Status::kDone:
      break;
  }
  Json reply = Json::parse(line, nullptr, /*allow_exceptions=*/false);
  if (!reply.is_object()) fail(KILN_INTERNAL_ERROR, "the worker sent garbage: {:.60}", line);
  if (reply.contains("error")) throw Error(KILN_INTERNAL_ERROR, reply["error"]);
  return reply;
}

}  // namespace

std::vector<std::string> worker_command(int device) {
  const char* chosen = std::getenv("KILN_WORKER");
  const std::filesystem::path program = chosen != nullptr && *chosen != '\0'
                                            ? chosen
                                            : own_image().parent_path().parent_path() / "bin/kiln";
  return {program.string(), "worker", "--device", std::to_string(device)};
}

Supervisor::Supervisor(std::vector<std::string> command, TimeLimits limits)
    : command_(std::move(command)), limits_(limits) {}

TrialResult Supervisor::run(const Trial& trial) {
  const Json request = {{"descriptor", trial.descriptor}, {"workload", trial.workload}};
  // A redraw replaces the very lengths that the workload was chosen for.
  const bool reusable = problem_ && problem_->request == request &&
                        (!problem_->redrawn || trial.mode == TrialMode::kReplay);
  if (!reusable) build_problem(trial, request);
  if (!problem_->failure.empty()) return {.detail = problem_->failure};

  TrialResult result = run_on_problem(trial);
  result.work = problem_->work;
  problem_->redrawn = trial.mode == TrialMode::kReplay;
  // A kernel that went wrong may have overwritten the inputs.
  if (!result.passed()) problem_.reset();
  return result;
}

void Supervisor::start_worker() {
  sent_keys_.clear();
  worker_.emplace(command_);
  try {
    receive_reply(*worker_, deadline_in(limits_.setup), limits_.setup);
  } catch (const std::exception& error) {
    worker_.reset();
    fail(KILN_INTERNAL_ERROR, "{} did not start as a worker: {}", command_[0], error.what());
  }
}

void Supervisor::build_problem(const Trial& trial, const Json& request) {
  problem_.reset();
  if (!worker_) start_worker();
  problem_ = BuiltProblem{.request = request};
  Json message = request;
  message["binaries"] = unsent_binaries(trial);
  const auto start = std::chrono::steady_clock::now();
  try {
    const Json reply = exchange(message, limits_.setup);
    problem_->work = {.bytes = reply.at("bytes"), .flops = reply.at("flops")};
    problem_->build_time = std::chrono::steady_clock::now() - start;
  } catch (const std::exception& error) {
    worker_.reset();
    problem_->failure = fmt::format("cannot build the problem: {}", error.what());
  }
}

TrialResult Supervisor::run_on_problem(const Trial& trial) {
  // A replay runs the reference again, which is not the candidate's time.
  const Seconds limit =
      limits_.trial + (trial.mode == TrialMode::kReplay ? 2 * problem_->build_time : Seconds(0));
  try {
    return decode_result(exchange({{"config", trial.config},
                                   {"mode", trial.mode},
                                   {"seed", trial.seed},
                                   {"binaries", unsent_binaries(trial)}},
                                  limit));
  } catch (const std::exception& error) {
    worker_.reset();
    return {.outcome = Outcome::kFailed, .detail = error.what()};
  }
}

Json Supervisor::unsent_binaries(const Trial& trial) {
  Json binaries = Json::object();
  for (const KernelBinary* binary : trial.binaries) {
    if (sent_keys_.insert(binary->key).second) binaries[binary->key] = to_hex(binary->cubin);
  }
  return binaries;
}

Json Supervisor::exchange(const Json& request, Seconds limit) {
  const Deadline deadline = deadline_in(limit);
  // What stops a send stops the receive too, which also collects the worker's last words.
  static_cast<void>(worker_->channel().send(to_line(request), deadline));
  return receive_reply(*worker_, deadline, limit);
}

}  // namespace kiln
