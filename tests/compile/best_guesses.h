#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <span>

#include "compiler/compiler.h"
#include "driver/context.h"
#include "ops/operation.h"
#include "render/render.h"

namespace kiln::test {

// Of the first and last buckets.
inline void check_best_guesses(std::span<const char* const> descriptors, const Target& target) {
  for (const char* descriptor : descriptors) {
    const auto operation = make_operation(Json::parse(descriptor));
    const Config first = operation->candidates(0, target).front();
    const Config last = operation->candidates(operation->buckets().size() - 1, target).front();
    for (const Config& config : first == last ? std::vector{first} : std::vector{first, last}) {
      for (const KernelSpec& spec : operation->kernels(config, target)) {
        INFO(descriptor << config.dump() << spec.entry << " on " << target.arch);
        const KernelStats stats = compile(render(spec), spec.entry, target.arch).stats;
        CHECK(stats.spill_bytes == 0);
        CHECK_FALSE(stats.serialised);
      }
    }
  }
}

inline Target each_target() {
  return arch_target(GENERATE("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"));
}

}  // namespace kiln::test
