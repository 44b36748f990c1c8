#include <kiln/attention.h>

#include <cmath>

#include "descriptor/tensor_check.h"
#include "reference/device.h"
#include "reference/tensor_view.h"
#include "tests/gpu/fixture.h"

namespace kiln::test {

TEST_CASE_METHOD(GpuFixture, "two key ranges merged by LSE equal one pass", "[attention]") {
  using reference::Bits;
  struct Pass {
    std::vector<Bits> out;
    std::vector<float> lse;
  };
  constexpr int kSplit = 3072;
  constexpr int kKeys = kSplit + 64;
  const LoadedOperation operation = serve(kContiguousAttention);

  for (const int queries : {1, 200}) {
    CAPTURE(queries);
    const Json request = {{"q", queries}, {"kv", kKeys}};
    const Job whole = job(operation.operation(),
                          {{"batch", Json::array({request})}, {"options", {{"lse", true}}}});
    const auto attend = [&](int first_key, int end_key) {
      const DeviceBuffer starts = reference::to_device<int>({first_key, end_key}, stream());
      const TensorView starts_view(starts.data(), kDevice, kInt32, {2});
      auto args = whole.args<kiln_attention_args>();
      args.kv_starts = starts_view.get();
      whole.poison(stream());
      operation.run(&args, whole.workspace.data(), whole.workspace.bytes(), {stream()});
      return Pass{download<Bits>(*args.out), download<float>(*args.lse)};
    };
    const Pass prefix = attend(0, kSplit);
    const Pass suffix = attend(kSplit, kKeys);
    const Pass both = attend(0, kKeys);
    check_output(whole);

    const std::size_t dims = both.out.size() / both.lse.size();
    int wrong_rows = 0;
    for (std::size_t row = 0; row < both.lse.size(); ++row) {
      const double prefix_share = std::exp(prefix.lse[row] - both.lse[row]);
      const double suffix_share = std::exp(suffix.lse[row] - both.lse[row]);
      double squared_error = 0;
      double squared_norm = 0;
      for (std::size_t i = row * dims; i < (row + 1) * dims; ++i) {
        const auto value = [&](const Pass& pass) { return reference::widen<true>(pass.out[i]); };
        const double merged = prefix_share * value(prefix) + suffix_share * value(suffix);
        squared_error += std::pow(merged - value(both), 2);
        squared_norm += std::pow(value(both), 2);
      }
      const bool right = std::abs(prefix_share + suffix_share - 1) < 2e-3 &&
                         std::sqrt(squared_error / squared_norm) < 1.5e-2;
      if (!right) ++wrong_rows;
    }
    CHECK(wrong_rows == 0);
  }
}

}  // namespace kiln::test
