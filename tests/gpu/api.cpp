// What only a GPU can show of the C API.
#include <dlfcn.h>
#include <kiln/kiln.h>

#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstdlib>
#include <thread>

#include "runtime/serving_plan.h"
#include "runtime/shell_quote.h"
#include "tests/gpu/fixture.h"
#include "tests/support/allocations.h"
#include "tests/support/scratch_folder.h"

namespace kiln::test {
namespace {

using Catch::Matchers::ContainsSubstring;

// One example behind the C API. It asserts nothing, so that any thread may use it.
class Client {
 public:
  Client(const GpuFixture& gpu, const Example& example)
      : descriptor_(example.descriptor),
        operation_(make_operation(Json::parse(example.descriptor))),
        family_(operation_->descriptor().at("op").get<std::string>()),
        job_(gpu.job(*operation_, Json::parse(example.workload))),
        stream_(gpu.stream()) {}

  [[nodiscard]] const Operation& operation() const { return *operation_; }
  [[nodiscard]] const Job& job() const { return job_; }
  [[nodiscard]] const kiln_op* op() const { return op_.get(); }

  // The operation outlives its runtime. `options` needs no size.
  kiln_status create(kiln_runtime_options options = {}, int device = kDevice) {
    options.size = sizeof options;
    if (options.cache_path == nullptr) options.cache_path = shared_cache_path().c_str();
    kiln_runtime* runtime = nullptr;
    kiln_op* op = nullptr;
    kiln_status status = kiln_runtime_create(&options, &runtime);
    if (status == KILN_OK) status = kiln_op_create(runtime, descriptor_, device, &op);
    kiln_runtime_destroy(runtime);
    op_.reset(op);
    return status;
  }

  [[nodiscard]] kiln_status run(void* workspace, std::size_t bytes) const {
    if (family_ == "mla") {
      return kiln_mla_run(op(), &job_.args<kiln_mla_args>(), workspace, bytes, stream_);
    }
    if (family_ == "moe") {
      return kiln_moe_run(op(), &job_.args<kiln_moe_args>(), workspace, bytes, stream_);
    }
    return kiln_attention_run(op(), &job_.args<kiln_attention_args>(), workspace, bytes, stream_);
  }

  [[nodiscard]] kiln_status run() const {
    return run(job_.workspace.data(), job_.workspace.bytes());
  }

 private:
  const char* descriptor_;
  std::unique_ptr<Operation> operation_;
  std::string family_;
  Job job_;
  CUstream stream_;
  std::unique_ptr<kiln_op, void (*)(kiln_op*)> op_{nullptr, kiln_op_destroy};
};

// A context beside the primary one, on the same GPU. It starts out current on no thread.
class SecondContext {
 public:
  SecondContext() {
    CUdevice device = 0;
    check(driver().cuDeviceGet(&device, kDevice), "cuDeviceGet");
    check(call("cuCtxCreate_v2", &context_, 0U, device), "cuCtxCreate");
    check(driver().cuCtxPopCurrent(&context_), "cuCtxPopCurrent");
  }
  SecondContext(const SecondContext&) = delete;
  SecondContext& operator=(const SecondContext&) = delete;
  ~SecondContext() { call("cuCtxDestroy_v2", context_); }

  [[nodiscard]] CUcontext handle() const { return context_; }

 private:
  // Driver lacks these functions, since Kiln itself never makes a context.
  template <typename... Args>
  static CUresult call(const char* name, Args... args) {
    void* function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    if (function == nullptr) return CUDA_ERROR_NOT_FOUND;
    return reinterpret_cast<CUresult (*)(Args...)>(function)(args...);
  }

  CUcontext context_ = nullptr;
};

void require_ok(kiln_status status) {
  INFO(kiln_last_error());
  REQUIRE(status == KILN_OK);
}

void check_refused(kiln_status status, kiln_status expected, const char* phrase) {
  CHECK(status == expected);
  CHECK_THAT(kiln_last_error(), ContainsSubstring(phrase));
}

}  // namespace

TEST_CASE_METHOD(GpuFixture, "a workspace sized for larger limits serves a batch", "[api]") {
  for (const Example& example : {kAttentionExample, kMlaExample, kMoeExample}) {
    Client client(*this, example);
    require_ok(client.create({.disable_dependent_launch = 1}));
    const kiln_limits limits{.size = sizeof limits, .max_tokens = 8192, .max_requests = 256};
    std::size_t bytes = 0;
    require_ok(kiln_op_workspace_size(client.op(), &limits, &bytes));
    const DeviceBuffer workspace(bytes);
    require_ok(client.run(workspace.data(), bytes));
    check_output(client.job());
  }
}

TEST_CASE_METHOD(GpuFixture, "MLA's arguments may end before sinks", "[api][mla]") {
  Client client(*this, kMlaExample);
  require_ok(client.create());
  kiln_mla_args args = client.job().args<kiln_mla_args>();
  args.sinks = args.q_latent;  // refused if it is read
  const auto run_with_size = [&](std::size_t size) {
    args.size = size;
    const DeviceBuffer& workspace = client.job().workspace;
    return kiln_mla_run(client.op(), &args, workspace.data(), workspace.bytes(), stream());
  };
  check_refused(run_with_size(sizeof args), KILN_INVALID_ARGUMENT, "sinks");
  check_refused(run_with_size(offsetof(kiln_mla_args, scale)), KILN_INVALID_ARGUMENT, "size");
  require_ok(run_with_size(offsetof(kiln_mla_args, sinks)));
  check_output(client.job());
}

TEST_CASE_METHOD(GpuFixture, "a run allocates nothing", "[api]") {
  for (const Example& example : {kAttentionExample, kMlaExample, kMoeExample}) {
    Client client(*this, example);
    require_ok(client.create());
    const std::size_t before = allocation_count();
    const kiln_status status = client.run();
    const std::size_t after = allocation_count();
    require_ok(status);
    CHECK(after == before);
    check_output(client.job());
  }
}

TEST_CASE_METHOD(GpuFixture, "a refused run leaves the operation usable", "[api]") {
  Client client(*this, kAttentionExample);
  check_refused(client.create({}, device_count()), KILN_NO_DEVICE, "device");
  require_ok(client.create());

  auto* workspace = static_cast<char*>(client.job().workspace.data());
  const std::size_t bytes = client.job().workspace.bytes();
  check_refused(client.run(workspace, bytes - 1), KILN_INVALID_ARGUMENT, "workspace_bytes");
  check_refused(client.run(nullptr, bytes), KILN_INVALID_ARGUMENT, "workspace");
  check_refused(client.run(workspace + 16, bytes), KILN_INVALID_ARGUMENT, "256");

  auto args = client.job().args<kiln_attention_args>();
  DLTensor elsewhere = *args.k;
  elsewhere.device.device_id = kDevice + 1;
  args.k = &elsewhere;
  check_refused(kiln_attention_run(client.op(), &args, workspace, bytes, stream()),
                KILN_INVALID_ARGUMENT, "k is on CUDA device 1");

  const kiln_moe_args moe_args{.size = sizeof moe_args};
  check_refused(kiln_moe_run(client.op(), &moe_args, workspace, bytes, stream()),
                KILN_INVALID_ARGUMENT, "kiln_attention_run");

  require_ok(client.run());
  check_output(client.job());
}

TEST_CASE_METHOD(GpuFixture, "a thread with no context creates and runs", "[api]") {
  for (const Example& example : {kAttentionExample, kMlaExample, kMoeExample}) {
    Client client(*this, example);
    std::string error;
    CUcontext context_after = nullptr;
    std::thread([&] {
      if (client.create() != KILN_OK || client.run() != KILN_OK) error = kiln_last_error();
      driver().cuCtxGetCurrent(&context_after);
    }).join();
    REQUIRE_THAT(error, Catch::Matchers::Equals(""));
    CHECK(context_after == nullptr);
    check_output(client.job());
  }
}

TEST_CASE_METHOD(GpuFixture, "two contexts on one GPU each serve their own operation", "[api]") {
  CUcontext primary = device_context(kDevice);
  const SecondContext context;
  for (const Example& example : {kAttentionExample, kMlaExample, kMoeExample}) {
    INFO(example.descriptor);
    Client first(*this, example);
    require_ok(first.create());
    {
      const ContextScope in_second(context.handle());
      const GpuFixture gpu;
      Client second(gpu, example);
      require_ok(second.create());

      // Each runs while the other's context is current.
      require_ok(first.run());
      CHECK(device_context(kDevice) == context.handle());
      {
        const ContextScope in_primary(primary);
        require_ok(second.run());
      }
      gpu.check_output(second.job());
    }
    check_output(first.job());
  }
}

TEST_CASE_METHOD(GpuFixture, "a child forked after the library was loaded can use CUDA", "[api]") {
  const auto program =
      std::filesystem::canonical("/proc/self/exe").replace_filename("load_and_fork");
  const std::string command = "KILN_CACHE=" + shell_quote(shared_cache_path().string()) + " " +
                              shell_quote(program.string()) + " --gpu";
  CHECK(std::system(command.c_str()) == 0);  // NOLINT(bugprone-command-processor): it is quoted
}

TEST_CASE_METHOD(GpuFixture, "create, destroy and a first run leave a capture valid", "[api]") {
  for (const Example& example : {kAttentionExample, kMlaExample, kMoeExample}) {
    Client client(*this, example);
    require_ok(client.create());
    const Graph graph(stream(), [&] {
      require_ok(client.create());  // and destroys the first
      require_ok(client.run());
    });
    graph.launch(stream());
    check_output(client.job());
  }
}

TEST_CASE_METHOD(GpuFixture, "strides are honoured after a cold create and a warm one", "[api]") {
  const ScratchFolder scratch;
  const std::string path = scratch.path() / "cache.db";
  for (
      const char* workload :
      {R"({"batch": [{"q": 1, "kv": 90}, {"q": 150, "kv": 200}], "options": {"q_layout": "fused"}})",
       R"({"batch": [{"q": 1, "kv": 90}, {"q": 150, "kv": 200}],
          "options": {"q_layout": "transposed", "int64_table": true}})"}) {
    INFO(workload);
    Client client(*this, {kAttention, workload});
    require_ok(client.create({.cache_path = path.c_str()}));
    require_ok(client.run());
    check_output(client.job());
  }
}

TEST_CASE_METHOD(GpuFixture, "a cache-only runtime misses, then serves once warmed", "[api]") {
  const ScratchFolder folder;
  const std::string path = folder.path() / "cache.db";
  const kiln_runtime_options cache_only{.cache_path = path.c_str(),
                                        .policy = KILN_POLICY_CACHE_ONLY};
  Client client(*this, kAttentionExample);
  check_refused(client.create(cache_only), KILN_CACHE_MISS, "kiln compile");
  require_ok(client.create({.cache_path = path.c_str()}));
  require_ok(client.create(cache_only));
  require_ok(client.run());
  check_output(client.job());
}

TEST_CASE_METHOD(GpuFixture, "tuning leaves records that a later create serves", "[api][tune]") {
  const ScratchFolder folder;
  const std::string path = folder.path() / "cache.db";
  Client client(*this, kMoeExample);
  require_ok(
      client.create({.cache_path = path.c_str(), .policy = KILN_POLICY_TUNE, .tune_budget_s = 90}));

  const cache::Store store(path, [](const std::string& fault) { FAIL_CHECK(fault); });
  const Operation& operation = client.operation();
  const std::vector<Config> served = plan_serving(store, operation, target()).configs;
  int records = 0;
  for (std::size_t bucket = 0; bucket < served.size(); ++bucket) {
    const auto record =
        store.find_tuning(tuning_key(operation, operation.buckets()[bucket], target()));
    if (!record) continue;
    ++records;
    CHECK(record->time_us > 0);
    CHECK(record->config == served[bucket].dump());
  }
  CHECK(records > 0);

  require_ok(client.create({.cache_path = path.c_str(), .policy = KILN_POLICY_CACHE_ONLY}));
  require_ok(client.run());
  check_output(client.job());
}

}  // namespace kiln::test
