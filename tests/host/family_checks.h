// What the host tests of several families ask of an operation.
#pragma once

#include <catch2/catch_test_macros.hpp>

#include "driver/context.h"
#include "reference/problem.h"
#include "tests/host/fake_tensors.h"
#include "tests/support/allocations.h"

namespace kiln::test {

inline std::unique_ptr<Operation> make(const char* text, const char* changes = "{}") {
  Json descriptor = Json::parse(text);
  descriptor.update(Json::parse(changes));
  return make_operation(descriptor);
}

inline void check_served_everywhere(const Operation& operation) {
  INFO(operation.descriptor().dump());
  CHECK(make_operation(operation.descriptor())->descriptor() == operation.descriptor());
  const std::vector<Bucket> buckets = operation.buckets();
  for (std::size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    Json row = operation.descriptor();
    row.update(buckets[bucket].workload);
    CHECK(operation.bucket_for(workload_limits(row)) == bucket);
    for (const char* arch : {"sm_86", "sm_90a"}) {
      const Target target = arch_target(arch);
      const std::vector<Config> configs = operation.candidates(bucket, target);
      CHECK_FALSE(configs.empty());
      for (const Config& config : configs) CHECK_NOTHROW(operation.kernels(config, target));
    }
  }
}

// Of a batch of 5 tokens.
inline void check_accepted(const Operation& operation, const void* args) {
  const std::size_t before = allocation_count();
  const Limits batch = operation.validate(args, fake::kDevice);
  const std::size_t after = allocation_count();
  CHECK(after == before);
  CHECK(batch.max_tokens == 5);
}

}  // namespace kiln::test
