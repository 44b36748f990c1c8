#include "reference/mla_output.h"

#include "reference/compare.cuh"
#include "reference/mla_inputs.h"
#include "reference/mla_uncast.cuh"

namespace kiln::reference {
namespace {

TensorView byte_view(const Output& pairs, DLDataType dtype) {
  const Strided& layout = pairs.layout();
  return {pairs.buffer().data(),
          current_device(),
          dtype,
          {layout.rows, layout.groups, 2 * layout.width},
          {2 * layout.row_stride, 2 * layout.group_stride, 1},
          2 * layout.first};
}

}  // namespace

MlaOutput::MlaOutput(const mla::Descriptor& descriptor, const MlaWorkload& workload,
                     const KernelLoader& load)
    : wide_(mla_token_layout(descriptor.fp8_out() ? "compact" : workload.out_layout,
                             workload.limits().max_tokens, descriptor.q_heads, kMlaValueDim),
            descriptor.dtype, load) {
  if (!descriptor.fp8_out()) {
    values_view_ = mla_token_view(wide_.buffer(), descriptor.dtype, wide_.layout());
    return;
  }
  const auto bytes = [&](Index width) {
    return Output(
        mla_token_layout(workload.out_layout, wide_.layout().rows, descriptor.q_heads, width / 2),
        descriptor.dtype, load);
  };
  const Cast& cast = cast_.emplace(
      Cast{bytes(kMlaValueDim), bytes(kMlaOutGroups), load(kernels(descriptor).back())});
  values_view_ = byte_view(cast.values, kFloat8E4m3);
  scales_view_ = byte_view(cast.scales, kMlaExponentType);
}

std::vector<KernelSpec> MlaOutput::kernels(const mla::Descriptor& descriptor) {
  std::vector<KernelSpec> specs = Output::kernels(descriptor.dtype);
  if (descriptor.fp8_out()) specs.push_back(kernel_spec("mla_uncast", descriptor.dtype));
  return specs;
}

void MlaOutput::poison(CUstream stream) const {
  wide_.buffer().fill(kPoisonByte, stream);
  if (!cast_) return;
  cast_->values.buffer().fill(kPoisonByte, stream);
  cast_->scales.buffer().fill(kPoisonByte, stream);
}

Verdict MlaOutput::verify(const Output::Rules& rules, CUstream stream) {
  if (!cast_) return wide_.verify(rules, stream);
  launch(cast_->uncast,
         UncastParams{.threads = rules.compared_rows * wide_.layout().groups * kMlaOutGroups,
                      .values = data_of<Bits>(cast_->values.buffer()),
                      .value_layout = cast_->values.layout(),
                      .scales = data_of<Bits>(cast_->scales.buffer()),
                      .scale_layout = cast_->scales.layout(),
                      .expected = expected(),
                      .out = data_of<Bits>(wide_.buffer()) + wide_.layout().first},
         stream);
  Verdict verdict = wide_.verify(rules, stream);
  for (Output* bytes : {&cast_->values, &cast_->scales}) {
    const Verdict margins = bytes->verify({.writable_rows = rules.writable_rows}, stream);
    if (!margins.passed) reject(verdict, margins.detail);
  }
  return verdict;
}

}  // namespace kiln::reference
