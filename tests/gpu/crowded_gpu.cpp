// No block may wait on one that is not resident.
#include <thread>

#include "compiler/compiler.h"
#include "driver/module.h"
#include "reference/device.h"
#include "tests/gpu/fixture.h"
#include "tests/gpu/moe_descriptors.h"

namespace kiln::test {
namespace {

constexpr const char* kHoldSource = R"(
struct Signals { int release, resident, gave_up; };

__device__ unsigned long long now_ns() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

extern "C" __global__ void hold(Signals* signals) {
  if (threadIdx.x == 0) {
    atomicAdd(&signals->resident, 1);
    const unsigned long long start = now_ns();
    while (atomicAdd(&signals->release, 0) == 0) {
      if (now_ns() - start > 3000000000ULL) {
        atomicAdd(&signals->gave_up, 1);
        break;
      }
      __nanosleep(10000);
    }
  }
  __syncthreads();
}
)";

// Holds half of the SMs from another stream, by taking all their shared memory. It gives up after
// three seconds, which turns a deadlock into a failure.
class Holder {
 public:
  explicit Holder(const Target& target)
      : module_(compile(kHoldSource, "hold", target.arch).cubin.data(),
                {.entry = "hold", .threads = 1024, .shared_bytes = target.shared_bytes_per_block}),
        blocks_(target.sm_count / 2),
        signals_(sizeof(Signals)) {}

  // Whether `action` ended while the SMs were held. It must not allocate or free.
  [[nodiscard]] bool outlasts(const std::function<void()>& action) const {
    signals_.fill(0, control_.handle());
    control_.synchronize();
    const CUdeviceptr address = signals_.address();
    module_.kernel().launch(blocks_, &address, {held_.handle(), false});
    while (read().resident < blocks_) std::this_thread::yield();
    action();
    const int release = 1;
    signals_.upload(&release, sizeof release, control_.handle());
    held_.synchronize();
    return read().gave_up == 0;
  }

 private:
  struct Signals {
    int release = 0;
    int resident = 0;
    int gave_up = 0;
  };

  [[nodiscard]] Signals read() const {
    Signals signals;
    signals_.download(&signals, sizeof signals, control_.handle());
    return signals;
  }

  Module module_;
  int blocks_;
  DeviceBuffer signals_;
  OwnedStream held_;
  OwnedStream control_;
};

}  // namespace

TEST_CASE_METHOD(GpuFixture, "a run ends while another stream holds half of the SMs",
                 "[attention][mla][moe]") {
  constexpr const char* kInvariant =
      R"({"op": "attention", "q_heads": 8, "kv_heads": 2, "head_dim": 128, "page_size": 16,
          "batch_invariant": true})";
  constexpr const char* kLongDecode = R"({"batch": [{"q": 1, "kv": 40000}]})";
  const Holder holder(target());
  for (const Example& example :
       {kAttentionExample, Example{kAttention, kLongDecode},
        Example{kAttention,
                R"({"batch": [{"q": 2000, "kv": 2000}, {"count": 200, "q": 1, "kv": 500}]})"},
        Example{kInvariant, kLongDecode}, kMlaExample, Example{kMla, kLongDecode}, kMoeExample,
        Example{kStripedMoe, R"({"tokens": 1000})"}}) {
    INFO(example.descriptor << "\n" << example.workload);
    const LoadedOperation operation = serve(example.descriptor);
    const Job crowded = job(operation.operation(), Json::parse(example.workload));
    CHECK(holder.outlasts([&] {
      crowded.enqueue(operation, {stream()});
      // This run finds the meetings' words as the first left them.
      crowded.enqueue(operation, {stream()});
      reference::synchronize(stream());
    }));
    check_output(crowded);
  }
}

}  // namespace kiln::test
