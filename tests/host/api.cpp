#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <kiln/kiln.hpp>
#include <string>
#include <thread>
#include <vector>

#include "ops/operation.h"
#include "support/log.h"
#include "tests/host/cache_cli.h"
#include "tests/support/scratch_folder.h"

namespace kiln {
namespace {

using Catch::Matchers::ContainsSubstring;

void check_invalid(kiln_status status, const std::string& message) {
  CHECK(status == KILN_INVALID_ARGUMENT);
  CHECK_THAT(kiln_last_error(), ContainsSubstring(message));
}

kiln_status try_options(const kiln_runtime_options& options) {
  kiln_runtime* runtime = nullptr;
  const kiln_status status = kiln_runtime_create(&options, &runtime);
  CHECK((runtime != nullptr) == (status == KILN_OK));
  kiln_runtime_destroy(runtime);
  return status;
}

struct ScratchRuntime {
  test::ScratchFolder folder;
  std::string cache = (folder.path() / "cache.db").string();
  Runtime runtime{{.cache_path = cache.c_str()}};

  kiln_status try_create(const std::string& descriptor, int device = 0) const {
    kiln_op* op = nullptr;
    const kiln_status status = kiln_op_create(runtime.get(), descriptor.c_str(), device, &op);
    kiln_op_destroy(op);
    return status;
  }
};

TEST_CASE_METHOD(ScratchRuntime, "null arguments are named", "[api]") {
  kiln_op* op = nullptr;
  std::size_t bytes = 0;
  const kiln_limits limits{.size = sizeof limits, .max_tokens = 1};
  check_invalid(kiln_runtime_create(nullptr, nullptr), "runtime is NULL");
  check_invalid(kiln_op_create(nullptr, "{}", 0, &op), "runtime is NULL");
  check_invalid(kiln_op_create(runtime.get(), nullptr, 0, &op), "descriptor is NULL");
  check_invalid(kiln_op_create(runtime.get(), "{}", 0, nullptr), "op is NULL");
  check_invalid(kiln_op_workspace_size(nullptr, &limits, &bytes), "op is NULL");
  check_invalid(kiln_op_workspace_size(nullptr, nullptr, &bytes), "limits is NULL");
  check_invalid(kiln_op_workspace_size(nullptr, &limits, nullptr), "bytes is NULL");
  check_invalid(kiln_attention_run(nullptr, nullptr, nullptr, 0, nullptr), "op is NULL");
  check_invalid(kiln_mla_run(nullptr, nullptr, nullptr, 0, nullptr), "op is NULL");
  check_invalid(kiln_append_run(nullptr, nullptr, nullptr, 0, nullptr), "op is NULL");
  check_invalid(kiln_merge_run(nullptr, nullptr, nullptr, 0, nullptr), "op is NULL");
  check_invalid(kiln_op_supported(nullptr, "sm_90a"), "descriptor is NULL");
  check_invalid(kiln_moe_run(nullptr, nullptr, nullptr, 0, nullptr), "op is NULL");
  check_invalid(kiln_delta_rule_run(nullptr, nullptr, nullptr, 0, nullptr), "op is NULL");
  check_invalid(kiln_route_run(nullptr, nullptr, nullptr, 0, nullptr), "op is NULL");
  check_invalid(kiln_grouped_gemm_run(nullptr, nullptr, nullptr, 0, nullptr), "op is NULL");
  check_invalid(kiln_gemm_run(nullptr, nullptr, nullptr, 0, nullptr), "op is NULL");
  check_invalid(kiln_repack_run(nullptr, nullptr, nullptr, 0, nullptr), "op is NULL");
  check_invalid(kiln_repack_size(nullptr, &bytes), "op is NULL");
  check_invalid(kiln_repack_size(nullptr, nullptr), "bytes is NULL");
}

TEST_CASE("a struct may be larger than today's if its tail is zero", "[api]") {
  struct {
    kiln_runtime_options options;
    std::int64_t later_field;
  } larger{};
  check_invalid(try_options(larger.options), "options->size is 0");
  larger.options.size = sizeof larger.options - 1;
  check_invalid(try_options(larger.options), "set it to sizeof(kiln_runtime_options)");
  larger.options.size = SIZE_MAX;
  check_invalid(try_options(larger.options), "options->size");

  larger.options.size = sizeof larger;
  CHECK(try_options(larger.options) == KILN_OK);
  larger.later_field = 1;
  check_invalid(try_options(larger.options), "upgrade the library");
}

TEST_CASE("options out of range are named", "[api]") {
  kiln_runtime_options options{.size = sizeof options};
  check_invalid(try_options({.size = sizeof options, .cache_path = ""}), "cache_path");
  check_invalid(try_options({.size = sizeof options, .tune_budget_s = -1}), "tune_budget_s");
  check_invalid(try_options({.size = sizeof options, .tune_budget_s = NAN}), "tune_budget_s");
  check_invalid(try_options({.size = sizeof options, .cache_max_bytes = -1}), "cache_max_bytes");
  check_invalid(try_options({.size = sizeof options, .record_path = ""}), "record_path");
  const std::vector<const char*> layers = {"a.db", "", nullptr};
  check_invalid(try_options({.size = sizeof options, .cache_layers = layers.data()}),
                "cache_layers[1]");
  const int policy = 99;
  std::memcpy(&options.policy, &policy, sizeof policy);
  check_invalid(try_options(options), "policy is 99");
}

TEST_CASE("options may end before those appended later, which are then not read", "[api]") {
  CHECK(try_options({.size = offsetof(kiln_runtime_options, cache_layers),
                     .cache_max_bytes = -1}) == KILN_OK);
  CHECK(try_options({.size = offsetof(kiln_runtime_options, should_stop)}) == KILN_OK);
}

TEST_CASE("a bad cap in the environment is named, unless an option overrides it", "[api]") {
  CHECK(test::process_passed(test::start_process([] {
    setenv("KILN_CACHE_MAX_BYTES", "plenty", 1);
    const Runtime capped({.cache_max_bytes = 1});
    kiln_runtime* runtime = nullptr;
    return kiln_runtime_create(nullptr, &runtime) == KILN_INVALID_ARGUMENT &&
           std::strstr(kiln_last_error(), "KILN_CACHE_MAX_BYTES") != nullptr;
  })));
}

TEST_CASE_METHOD(ScratchRuntime,
                 "valid descriptors are recorded canonically, though creation fails", "[api]") {
  const std::string record = folder.path() / "ops.jsonl";
  SECTION("by option") {
    runtime = Runtime({.cache_path = cache.c_str(), .record_path = record.c_str()});
  }
  SECTION("by environment") {
    setenv("KILN_RECORD", record.c_str(), 1);
    runtime = Runtime({.cache_path = cache.c_str()});
    unsetenv("KILN_RECORD");
  }
  const std::string merge = R"({"op": "merge", "q_heads": 8, "value_dim": 64})";
  CHECK(try_create(merge, 1000) == KILN_NO_DEVICE);
  CHECK(try_create(R"({"dtype": "bf16", "value_dim": 64, "q_heads": 8, "op": "merge"})", 1000) ==
        KILN_NO_DEVICE);
  CHECK(try_create(R"({"op": "merge"})", 1000) == KILN_INVALID_ARGUMENT);
  CHECK(test::content_of(record) == make_operation(Json::parse(merge))->descriptor().dump() + "\n");
}

TEST_CASE("limits out of range are named", "[api]") {
  const auto try_limits = [](std::int64_t tokens, std::int64_t requests) {
    const kiln_limits limits{sizeof limits, tokens, requests};
    std::size_t bytes = 0;
    return kiln_op_workspace_size(nullptr, &limits, &bytes);
  };
  check_invalid(try_limits(0, 0), "max_tokens is 0");
  check_invalid(try_limits(1LL << 31, 0), "max_tokens is 2147483648");
  check_invalid(try_limits(1, -1), "max_requests is -1");
  check_invalid(try_limits(1, 1LL << 31), "max_requests is 2147483648");
}

TEST_CASE_METHOD(ScratchRuntime, "a bad descriptor is refused on any machine", "[api]") {
  check_invalid(try_create(""), "not valid JSON");
  check_invalid(try_create(R"({"op": "moe"} trailing)"), "not valid JSON");
  check_invalid(try_create(R"({"hidden": 1e999})"), "not valid JSON");
  check_invalid(try_create(R"({"op": "moe", "op": "attention"})"), "\"op\" twice");
  check_invalid(try_create(std::string(100'000, '[')), "nested");
  check_invalid(try_create(R"({"op": "attention", "q_heads": 7, "kv_heads": 2, "head_dim": 64})"),
                "kv_heads");

  check_invalid(try_create("{\"op\": \"\xff\"}"), "UTF-8");
  CHECK(std::strchr(kiln_last_error(), '\xff') == nullptr);
  CHECK_FALSE(std::filesystem::exists(cache));
}

TEST_CASE_METHOD(ScratchRuntime, "a GPU that is not there is an error", "[api]") {
  const std::string descriptor =
      R"({"op": "attention", "q_heads": 8, "kv_heads": 2, "head_dim": 64})";
  CHECK(try_create(descriptor, 1000) == KILN_NO_DEVICE);
  check_invalid(try_create(descriptor, -1), "device is -1");
}

TEST_CASE_METHOD(ScratchRuntime, "the C++ wrapper throws the status and message", "[api]") {
  try {
    const Op op(runtime, "{");
    FAIL("no exception");
  } catch (const Exception& error) {
    CHECK(error.status() == KILN_INVALID_ARGUMENT);
    CHECK_THAT(error.what(), ContainsSubstring("not valid JSON"));
  }
}

TEST_CASE("support is answered for any architecture without a GPU", "[api]") {
  for (const char* descriptor : {
           R"({"op": "attention", "q_heads": 8, "head_dim": 64})",
           R"({"op": "mla", "q_heads": 16})",
           R"({"op": "append", "kv_heads": 8, "head_dim": 64, "kv_dtype": "fp8_e4m3"})",
           R"({"op": "merge", "q_heads": 8, "value_dim": 64})",
           R"({"op": "moe", "experts": 8, "top_k": 2, "hidden": 64, "intermediate": 64})",
       }) {
    CHECK(is_supported(descriptor, "sm_90a"));
  }
  const char* merge = R"({"op": "merge", "q_heads": 8, "value_dim": 64})";
  CHECK(is_supported(merge, "sm_80"));
  check_invalid(kiln_op_supported(merge, "sm_1"), "sm_90a");
  for (const char* old : {"sm_61", "sm_70", "sm_75"}) {
    CHECK(kiln_op_supported(merge, old) == KILN_UNSUPPORTED);
    CHECK_THAT(kiln_last_error(), ContainsSubstring(old) && ContainsSubstring("sm_80"));
  }

  CHECK(is_supported(R"({"op": "moe", "experts": 8, "top_k": 2, "hidden": 64, "intermediate": 64})",
                     "sm_80"));
  CHECK_FALSE(
      is_supported(R"({"op": "merge", "q_heads": 8, "value_dim": 64, "dtype": "fp32"})", "sm_90a"));
  CHECK_THAT(kiln_last_error(), ContainsSubstring("dtype"));
  CHECK_THROWS_WITH(is_supported(R"({"op": "merge"})", "sm_90a"), ContainsSubstring("q_heads"));
}

TEST_CASE("each thread has its own last error", "[api]") {
  kiln_runtime_create(nullptr, nullptr);
  std::string at_start = "unset";
  std::thread([&] {
    at_start = kiln_last_error();
    kiln_moe_run(nullptr, nullptr, nullptr, 0, nullptr);
  }).join();
  CHECK(at_start.empty());
  CHECK_THAT(kiln_last_error(), ContainsSubstring("runtime is NULL"));
}

TEST_CASE("the log callback gets messages from its level up, until it is removed", "[api]") {
  using Messages = std::vector<std::pair<kiln_log_level, std::string>>;
  Messages messages;
  kiln_set_log_callback(
      [](void* user, kiln_log_level level, const char* message) {
        static_cast<Messages*>(user)->emplace_back(level, message);
      },
      &messages, KILN_LOG_INFO);
  log_debug("too quiet");
  log_info("{} kernels", 3);
  log_warning("{}", "{braces}");
  kiln_set_log_callback(nullptr, nullptr, KILN_LOG_DEBUG);
  log_info("too late");
  CHECK(messages == Messages{{KILN_LOG_INFO, "3 kernels"}, {KILN_LOG_WARNING, "{braces}"}});
}

}  // namespace
}  // namespace kiln
