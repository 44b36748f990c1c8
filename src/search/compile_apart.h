// Edited source may hang or crash the compiler, so a child process compiles it first. It keeps
// nothing: the cache's cap and layers stay the parent's business.
#pragma once

#include <string>

#include "ops/operation.h"
#include "tuner/channel.h"

namespace kiln::search {

// Returns why it did not compile, or nothing.
std::string compile_apart(const KernelSpec& spec, const Target& target, int device, Seconds limit);

// The child's side. Returns its exit status.
int serve_as_compiler();

}  // namespace kiln::search
