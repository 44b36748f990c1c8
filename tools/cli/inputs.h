// Turns the options that commands share into the library's objects.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "cache/store.h"
#include "ops/operation.h"
#include "options.h"

namespace kiln::cli {

// `argument` is a file, "-" or the JSON text itself. `subject` names it in errors.
Json read_json(const std::string& argument, std::string_view subject);

// A file of CUDA source, or "-".
std::string read_source(const std::string& path);

std::unique_ptr<Operation> read_operation(const Options& options);

// The index of --bucket.
std::size_t named_bucket(const Operation& operation, const Options& options);

// --config, merged over the best guess of --bucket, or else of the first bucket.
Config given_config(const Operation& operation, const Options& options, const Target& target);

// The best guess with the keys of `changes` replaced.
Config merge_config(Config best_guess, const Json& changes);

std::filesystem::path cache_path(const Options& options);

// The flags, else the environment.
cache::Settings cache_settings(const Options& options);

// Its faults are warnings.
cache::Store open_store(const Options& options);

// --arch, else the GPU present, else sm_90a.
Target compile_target(const Options& options);

// That target's architecture, even one that compile_target refuses.
std::string compile_arch(const Options& options);

// The GPU that --device names. Throws KILN_NO_DEVICE without it.
Target gpu_target(const Options& options);

}  // namespace kiln::cli
