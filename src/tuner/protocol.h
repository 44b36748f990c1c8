// A worker speaks JSON lines on its standard input, a socket. It opens with {"ready": true}, then
// answers each request, or reports {"error"} and exits:
//
//   {"descriptor", "workload", "binaries"}  builds the problem  ->  {"bytes", "flops"}
//   {"config", "mode", "seed", "binaries"}  runs one trial on it  ->  a result, and "idle_kernels"
//
// "binaries" maps the keys of cubins that the worker has not yet seen to their code in hex, so a
// worker needs neither the cache nor NVRTC.
#pragma once

#include <string>
#include <string_view>

#include "support/json.h"
#include "tuner/trial.h"

namespace kiln {

// Compiler logs and driver messages need not be valid UTF-8.
std::string to_line(const Json& message);

std::string to_hex(std::string_view bytes);
std::string from_hex(std::string_view hex);

// What a tuning record keeps of a result. The work belongs to the problem.
Json encode_result(const TrialResult& result);
TrialResult decode_result(const Json& message);

}  // namespace kiln
