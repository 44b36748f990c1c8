#include <kiln/core.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "api/boundary.h"
#include "api/op_handle.h"
#include "cache/store.h"
#include "driver/context.h"
#include "runtime/descriptor_recorder.h"
#include "runtime/loaded_operation.h"
#include "runtime/serving_plan.h"
#include "support/interruption.h"
#include "support/log.h"
#include "support/parse_json.h"
#include "tuner/tuner.h"

struct kiln_runtime {
  kiln::cache::Store store;
  kiln::DescriptorRecorder recorder;
  kiln_policy policy;
  bool dependent_launch;
  std::chrono::duration<double> tune_budget;
  kiln::StopQuery stop;
};

namespace kiln::api {
namespace {

constexpr double kDefaultTuneBudgetS = 60;
constexpr std::int64_t kMaxCount = std::numeric_limits<std::int32_t>::max();

// A program built before some options were appended passes a shorter struct.
kiln_runtime_options read_options(const kiln_runtime_options* given) {
  constexpr std::array kEarlierBytes = {offsetof(kiln_runtime_options, cache_layers),
                                        offsetof(kiln_runtime_options, should_stop)};
  kiln_runtime_options options{};
  if (given == nullptr) return options;
  const bool earlier = std::ranges::find(kEarlierBytes, given->size) != kEarlierBytes.end();
  const std::size_t bytes = earlier ? given->size : sizeof options;
  if (bytes == sizeof options) check_struct_size(given, bytes, "options", "kiln_runtime_options");
  std::memcpy(&options, given, bytes);
  return options;
}

void check_options(const kiln_runtime_options& options) {
  if (const int policy = value_of(options.policy);
      policy < KILN_POLICY_COMPILE || policy > KILN_POLICY_TUNE) {
    fail(KILN_INVALID_ARGUMENT,
         "options->policy is {}; use KILN_POLICY_COMPILE, KILN_POLICY_CACHE_ONLY or "
         "KILN_POLICY_TUNE",
         policy);
  }
  if (!std::isfinite(options.tune_budget_s) || options.tune_budget_s < 0) {
    fail(KILN_INVALID_ARGUMENT, "options->tune_budget_s is {}; give seconds, or 0 for {}",
         options.tune_budget_s, kDefaultTuneBudgetS);
  }
  if (options.cache_path != nullptr && *options.cache_path == '\0') {
    fail(KILN_INVALID_ARGUMENT,
         "options->cache_path is empty; name a file, or pass NULL for the default cache");
  }
  if (options.cache_max_bytes < 0) {
    fail(KILN_INVALID_ARGUMENT,
         "options->cache_max_bytes is {}; give a size in bytes, or 0 for the default",
         options.cache_max_bytes);
  }
  if (options.record_path != nullptr && *options.record_path == '\0') {
    fail(KILN_INVALID_ARGUMENT,
         "options->record_path is empty; name a file, or pass NULL for the default");
  }
}

std::vector<std::filesystem::path> checked_layers(const char* const* paths) {
  std::vector<std::filesystem::path> layers;
  for (; *paths != nullptr; ++paths) {
    if (**paths == '\0') {
      fail(KILN_INVALID_ARGUMENT,
           "options->cache_layers[{}] is empty; name a file, or end the list with NULL",
           layers.size());
    }
    layers.emplace_back(*paths);
  }
  return layers;
}

cache::Settings cache_settings(const kiln_runtime_options& options) {
  return {.path = options.cache_path != nullptr ? options.cache_path : cache::default_path(),
          .layers = options.cache_layers != nullptr ? checked_layers(options.cache_layers)
                                                    : cache::default_layers(),
          .max_bytes =
              options.cache_max_bytes > 0 ? options.cache_max_bytes : cache::default_max_bytes()};
}

kiln_runtime* create_runtime(const kiln_runtime_options& options) {
  check_options(options);
  return new kiln_runtime{
      .store = {cache_settings(options),
                [](const std::string& fault) { log_message(KILN_LOG_WARNING, fault); }},
      .recorder = DescriptorRecorder(options.record_path != nullptr ? options.record_path
                                                                    : default_record_path()),
      .policy = options.policy,
      .dependent_launch = options.disable_dependent_launch == 0,
      .tune_budget = std::chrono::duration<double>(options.tune_budget_s > 0 ? options.tune_budget_s
                                                                             : kDefaultTuneBudgetS),
      .stop = {options.should_stop, options.should_stop_user}};
}

std::vector<Config> configs_by_policy(kiln_runtime& runtime, KernelLookup& lookup,
                                      const Operation& operation, const Target& target,
                                      int device) {
  if (runtime.policy == KILN_POLICY_TUNE) {
    check_supported(operation, target);
    try {
      return tune_missing_buckets(operation, target, device, runtime.store, runtime.tune_budget);
    } catch (const std::exception& error) {
      log_warning("tuning failed, so untuned buckets take their best guess: {}", error.what());
    }
  }
  return serving_configs(lookup, operation, target);
}

std::unique_ptr<Operation> parse_operation(std::string_view descriptor) {
  return make_operation(parse_json(descriptor, "the descriptor"));
}

// A machine without a GPU can still record what an engine asks for.
Target target_or_record(kiln_runtime& runtime, const Operation& operation, int device) {
  try {
    return device_target(device);
  } catch (const Error& error) {
    if (error.status() == KILN_NO_DEVICE) runtime.recorder.record(operation.descriptor());
    throw;
  }
}

kiln_op* create_op(kiln_runtime& runtime, std::string_view descriptor, int device) {
  // Before the driver is asked for: a bad descriptor is reported the same on every machine.
  const std::shared_ptr<const Operation> operation = parse_operation(descriptor);
  if (device < 0) fail(KILN_INVALID_ARGUMENT, "device is {}; GPUs are numbered from 0", device);
  const Target target = target_or_record(runtime, *operation, device);
  check_architecture(target.arch);
  const InterruptibleScope interruptible(runtime.stop);
  KernelLookup lookup(runtime.store, target.arch);
  const std::vector<Config> configs =
      configs_by_policy(runtime, lookup, *operation, target, device);
  // Not earlier, since what the GPU cannot serve could not be pre-warmed either.
  runtime.recorder.record(operation->descriptor());

  const KernelProvider provider(
      runtime.store, runtime.policy == KILN_POLICY_CACHE_ONLY ? OnMiss::kFail : OnMiss::kCompile);
  auto* op = new kiln_op{.loaded = {operation, configs, provider, lookup, device},
                         .family = operation->descriptor().at("op").get<std::string>(),
                         .dependent_launch = runtime.dependent_launch};
  runtime.store.save_uses();  // a server may never destroy its runtime
  return op;
}

Limits checked_limits(const kiln_limits& limits) {
  if (limits.max_tokens < 1 || limits.max_tokens > kMaxCount) {
    fail(KILN_INVALID_ARGUMENT, "limits->max_tokens is {}; it must be from 1 to {}",
         limits.max_tokens, kMaxCount);
  }
  if (limits.max_requests < 0 || limits.max_requests > kMaxCount) {
    fail(KILN_INVALID_ARGUMENT,
         "limits->max_requests is {}; it must be from 1 to {}, or 0 for as many as max_tokens",
         limits.max_requests, kMaxCount);
  }
  return {.max_tokens = limits.max_tokens,
          .max_requests = limits.max_requests > 0 ? limits.max_requests : limits.max_tokens};
}

}  // namespace
}  // namespace kiln::api

namespace api = kiln::api;

const char* kiln_version() { return KILN_VERSION; }

const char* kiln_last_error() { return api::last_error(); }

void kiln_set_log_callback(kiln_log_callback callback, void* user, kiln_log_level min_level) {
  const int level = std::clamp<int>(api::value_of(min_level), KILN_LOG_DEBUG, KILN_LOG_ERROR);
  api::guarded([&] { kiln::set_log_callback(callback, user, static_cast<kiln_log_level>(level)); });
}

kiln_status kiln_runtime_create(const kiln_runtime_options* options, kiln_runtime** runtime) {
  return api::guarded([&] {
    api::required(runtime, "runtime", "the address of a kiln_runtime*") = nullptr;
    *runtime = api::create_runtime(api::read_options(options));
  });
}

void kiln_runtime_destroy(kiln_runtime* runtime) { delete runtime; }

kiln_status kiln_op_supported(const char* descriptor, const char* arch) {
  return api::guarded([&] {
    api::required(descriptor, "descriptor", "its JSON text");
    const std::unique_ptr<kiln::Operation> operation = api::parse_operation(descriptor);
    kiln::check_supported(*operation,
                          arch != nullptr ? kiln::arch_target(arch) : kiln::device_target(0));
  });
}

kiln_status kiln_op_create(kiln_runtime* runtime, const char* descriptor, int32_t device,
                           kiln_op** op) {
  return api::guarded([&] {
    api::required(op, "op", "the address of a kiln_op*") = nullptr;
    api::required(runtime, "runtime", "one from kiln_runtime_create");
    api::required(descriptor, "descriptor", "its JSON text");
    *op = api::create_op(*runtime, descriptor, device);
  });
}

kiln_status kiln_op_workspace_size(const kiln_op* op, const kiln_limits* limits, size_t* bytes) {
  return api::guarded([&] {
    api::required(bytes, "bytes", "the address of a size_t") = 0;
    const kiln::Limits checked =
        api::checked_limits(api::required_struct(limits, "limits", "kiln_limits"));
    *bytes = api::required_op(op).loaded.workspace_bytes(checked);
  });
}

void kiln_op_destroy(kiln_op* op) { delete op; }
