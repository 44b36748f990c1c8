#include "deploy/deployment.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "deploy/model_plan.h"
#include "deploy/read_file.h"
#include "deploy/recorded_file.h"
#include "runtime/serving_plan.h"
#include "support/error.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

// Those of vLLM's server on an H100.
constexpr int kDefaultMaxTokens = 8192;
constexpr int kDefaultMaxRequests = 1024;

class DeploymentBuilder {
 public:
  // `label` opens its messages.
  void add_model(const fs::path& config, const ModelOptions& options, const std::string& label) {
    const ModelConfig model = ModelConfig::load(config);
    ModelPlan plan;
    try {
      plan = plan_model(model, options);
    } catch (const Error& error) {
      fail(error.status(), "{}{}", label, error.what());
    }
    for (const Json& descriptor : plan.descriptors) add(make_operation(descriptor));
    for (const std::string& line : plan.unserved) deployment_.unserved.push_back(label + line);
    for (const std::string& line : plan.notes) deployment_.notes.push_back(label + line);
    deployment_.attention_scale = ++models_ == 1 ? plan.attention_scale : std::nullopt;
  }

  void add_descriptors(std::span<const ListedDescriptor> descriptors) {
    for (const auto& [origin, descriptor] : descriptors) {
      try {
        add(make_operation(descriptor));
      } catch (const Error& error) {
        const std::string message = fmt::format("{}: {}", origin, error.what());
        if (error.status() != KILN_UNSUPPORTED) throw Error(error.status(), message);
        deployment_.unserved.push_back(message);
      }
    }
  }

  Deployment take() { return std::move(deployment_); }

 private:
  void add(std::shared_ptr<const Operation> operation) {
    if (!seen_.insert(operation->descriptor().dump()).second) return;
    if (seen_.size() > kMaxDescriptors) {
      fail(KILN_INVALID_ARGUMENT, "the deployment has more than {} operations; split it",
           kMaxDescriptors);
    }
    deployment_.operations.push_back(std::move(operation));
  }

  Deployment deployment_;
  std::set<std::string> seen_;
  int models_ = 0;
};

// Any input, as the deployment file that would list it.
DeploymentFile read_input(const fs::path& path) {
  std::error_code ignored;
  std::string kind = fs::is_directory(path, ignored) ? "" : path.extension().string();
  for (char& c : kind) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (kind == ".jsonl") return {.recorded = {path}};
  if (kind != ".toml") return {.models = {{.config = path}}};
  DeploymentFile file = parse_deployment_file(
      read_file(path, kMaxDeploymentFileBytes, "a deployment's TOML"), path.string());
  for (ListedModel& model : file.models) model.config = path.parent_path() / model.config;
  for (fs::path& recorded : file.recorded) recorded = path.parent_path() / recorded;
  return file;
}

Limits limits_of(const DeploymentOptions& flags, const DeploymentOptions& file) {
  const int tokens = flags.max_tokens.value_or(file.max_tokens.value_or(kDefaultMaxTokens));
  const int requests = flags.max_requests.value_or(
      file.max_requests.value_or(std::min(kDefaultMaxRequests, tokens)));
  if (tokens < 1 || requests < 1) {
    fail(KILN_INVALID_ARGUMENT,
         "--max-tokens is {} and --max-requests is {}; both must be positive", tokens, requests);
  }
  return {.max_tokens = tokens, .max_requests = requests};
}

}  // namespace

Deployment load_deployment(const fs::path& path, const DeploymentOptions& flags) {
  const DeploymentFile file = read_input(path);
  if (file.models.empty() && flags.model.over(file.options.model) != ModelOptions()) {
    fail(KILN_INVALID_ARGUMENT,
         "{} has no model, and its descriptors are already one GPU's: leave out tp, ep, dtype, "
         "kv_dtype, page_size, batch_invariant, separate_shared_experts and gemm, as flags and as "
         "top-level keys",
         path.string());
  }
  DeploymentBuilder builder;
  for (const auto& [config, options] : file.models) {
    builder.add_model(config, flags.model.over(options.over(file.options.model)),
                      config == path ? "" : config.string() + ": ");
  }
  for (const fs::path& recorded : file.recorded) {
    builder.add_descriptors(parse_recorded_file(
        read_file(recorded, kMaxRecordedFileBytes, "a file that a runtime recorded"),
        recorded.string()));
  }
  builder.add_descriptors(file.descriptors);

  Deployment deployment = builder.take();
  deployment.limits = limits_of(flags, file.options);
  for (const std::string& arch : flags.archs.empty() ? file.options.archs : flags.archs) {
    if (std::ranges::count(deployment.archs, arch) == 0) deployment.archs.push_back(arch);
  }
  return deployment;
}

std::vector<Placement> place_operations(Deployment& deployment, std::span<const Target> targets) {
  std::vector<Placement> placements;
  for (const Target& target : targets) {
    for (const auto& operation : deployment.operations) {
      try {
        placements.push_back({operation, target, best_guesses(*operation, target)});
      } catch (const Error& error) {
        if (error.status() != KILN_UNSUPPORTED) throw;
        deployment.unserved.push_back(
            fmt::format("{} on {}: {}", operation->descriptor().dump(), target.arch, error.what()));
      }
    }
  }
  return placements;
}

}  // namespace kiln
