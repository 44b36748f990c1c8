// The 4-bit repacks are checked by the products that read them.
#include <kiln/moe.h>

#include <numeric>

#include "descriptor/tensor_check.h"
#include "reference/device.h"
#include "reference/tensor_view.h"
#include "tests/gpu/fixture.h"

namespace kiln::test {

TEST_CASE_METHOD(GpuFixture, "a repack transposes each expert and writes nothing between them",
                 "[repack]") {
  constexpr std::int64_t kExperts = 3;
  constexpr std::int64_t kInputs = 136;
  constexpr std::int64_t kRows = 80;
  constexpr std::int64_t kStride = kRows * kInputs + 24;
  constexpr std::uint16_t kUntouched = 0xffff;
  const Json descriptor = Json::parse(R"({"op": "repack", "weights": "bf16",
      "checkpoint": "transposed", "inputs": 136, "outputs": 40, "gated": true})");
  const Subject served = subject(descriptor, Coverage::kServing);
  const LoadedOperation operation = load(served, served.configs.front());

  std::vector<std::uint16_t> values(kExperts * kInputs * kRows);
  std::iota(values.begin(), values.end(), std::uint16_t{0});
  std::vector<std::uint16_t> expected(kExperts * kStride, kUntouched);
  const DeviceBuffer source = reference::to_device(values, stream());
  const DeviceBuffer packed = reference::to_device(expected, stream());
  for (const std::uint16_t index : values) {
    const std::int64_t expert = index / (kInputs * kRows);
    expected[expert * kStride + index % kRows * kInputs + index / kRows % kInputs] = index;
  }

  const TensorView source_view(source.data(), kDevice, kBfloat16, {kExperts, kInputs, kRows});
  const TensorView packed_view(packed.data(), kDevice, {kDLUInt, 8, 1},
                               {kExperts, 2 * kRows * kInputs}, {2 * kStride, 1});
  const kiln_repack_args args{
      .size = sizeof(args), .source = {.values = source_view.get()}, .packed = packed_view.get()};
  operation.run(&args, nullptr, 0, {stream()});
  const bool equal = reference::to_host<std::uint16_t>(packed, stream()) == expected;
  CHECK(equal);
}

}  // namespace kiln::test
