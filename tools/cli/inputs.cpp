#include "inputs.h"

#include <fmt/ranges.h>

#include <fstream>
#include <iostream>
#include <sstream>

#include "driver/context.h"
#include "support/error.h"
#include "support/log.h"
#include "support/parse_json.h"

namespace kiln::cli {
namespace {

constexpr const char* kDefaultArch = "sm_90a";

std::string read_all(std::istream& stream) {
  std::ostringstream text;
  text << stream.rdbuf();
  return text.str();
}

std::string read_text(const std::string& argument, std::string_view subject) {
  if (argument == "-") return read_all(std::cin);
  const std::size_t first = argument.find_first_not_of(" \t\r\n");
  if (first != std::string::npos && (argument[first] == '{' || argument[first] == '[')) {
    return argument;
  }
  if (std::error_code ignored; std::filesystem::is_directory(argument, ignored)) {
    fail(KILN_INVALID_ARGUMENT,
         "\"{}\" is a folder: give {} as a JSON file, as - for stdin, or as JSON text", argument,
         subject);
  }
  std::ifstream file(argument);
  if (!file) {
    fail(KILN_INVALID_ARGUMENT,
         "cannot read \"{}\": give {} as a JSON file, as - for stdin, or as JSON text", argument,
         subject);
  }
  return read_all(file);
}

}  // namespace

Json read_json(const std::string& argument, std::string_view subject) {
  return parse_json(read_text(argument, subject), subject);
}

std::string read_source(const std::string& path) {
  if (path == "-") return read_all(std::cin);
  std::ifstream file(path);
  if (std::error_code ignored; !file || std::filesystem::is_directory(path, ignored)) {
    fail(KILN_INVALID_ARGUMENT,
         "cannot read \"{}\": give FILE as a file of CUDA source, or as - for stdin", path);
  }
  return read_all(file);
}

std::unique_ptr<Operation> read_operation(const Options& options) {
  return make_operation(read_json(options.input, "the descriptor"));
}

std::size_t named_bucket(const Operation& operation, const Options& options) {
  std::vector<std::string> names;
  for (const Bucket& bucket : operation.buckets()) {
    if (bucket.name == options.bucket) return names.size();
    names.push_back(bucket.name);
  }
  fail(KILN_INVALID_ARGUMENT, "--bucket is \"{}\"; use one of {}", options.bucket,
       fmt::join(names, ", "));
}

Config given_config(const Operation& operation, const Options& options, const Target& target) {
  const std::size_t bucket = options.bucket.empty() ? 0 : named_bucket(operation, options);
  return merge_config(operation.candidates(bucket, target).front(),
                      read_json(options.config, "--config"));
}

Config merge_config(Config best_guess, const Json& changes) {
  if (!changes.is_object()) {
    fail(KILN_INVALID_ARGUMENT, "a config is {}; it must be an object such as {}", changes.dump(),
         best_guess.dump());
  }
  best_guess.update(changes);
  // Configs of earlier releases name this. No kernel has it, and it affected no result.
  best_guess.erase("step_ahead");
  return best_guess;
}

std::filesystem::path cache_path(const Options& options) {
  return options.cache.empty() ? cache::default_path() : std::filesystem::path(options.cache);
}

cache::Settings cache_settings(const Options& options) {
  const std::vector<std::filesystem::path> layers(options.cache_layers.begin(),
                                                  options.cache_layers.end());
  return {
      .path = cache_path(options),
      .layers = layers.empty() ? cache::default_layers() : layers,
      .max_bytes = options.cache_max_bytes ? *options.cache_max_bytes : cache::default_max_bytes()};
}

cache::Store open_store(const Options& options) {
  return {cache_settings(options), [](const std::string& message) { log_warning("{}", message); }};
}

Target compile_target(const Options& options) {
  if (!options.arch.empty()) return arch_target(options.arch);
  return device_count() > 0 ? gpu_target(options) : arch_target(kDefaultArch);
}

std::string compile_arch(const Options& options) {
  if (!options.arch.empty()) return options.arch;
  return device_count() > 0 ? device_target(options.device).arch : kDefaultArch;
}

Target gpu_target(const Options& options) {
  Target target = device_target(options.device);
  check_architecture(target.arch);
  if (!options.arch.empty() && options.arch != target.arch) {
    fail(KILN_INVALID_ARGUMENT,
         "--arch is \"{}\", but this command runs on an {} GPU: leave it out", options.arch,
         target.arch);
  }
  return target;
}

}  // namespace kiln::cli
