#include "ops/dense_gemm/operands.h"

#include "descriptor/tensor.h"
#include "ops/resources.h"

namespace kiln::dense_gemm {
namespace {

constexpr int kCastThreads = 256;
constexpr int kCastThreadValues = 16;

// A block of scales has all its rows together, as a tile reads them.
Input carve(WorkspaceCarver& carver, int depth, bool fp8, std::int64_t rows) {
  const int pitch = round_up(depth, kScaleBlock);
  if (!fp8) return {carver.take<unsigned short>(rows * pitch), pitch, {}};
  return {carver.take<unsigned char>(rows * pitch),
          pitch,
          {carver.take<float>(rows * (pitch / kScaleBlock)), 1, rows}};
}

Input given_input(const kiln_gemm_args& args) {
  Input input{address_of(*args.x), stride_of(*args.x, 0), {}};
  if (const DLTensor* scales = args.x_scales; scales != nullptr) {
    input.scales = {address_of<float>(*scales), stride_of(*scales, 0), stride_of(*scales, 1)};
  }
  return input;
}

}  // namespace

void InputCast::append_kernel(std::vector<KernelSpec>& specs) const {
  if (!needed()) return;
  specs.push_back({.entry = "dense_gemm_cast",
                   .template_path = "dense_gemm/cast.cu",
                   .element = descriptor_.shape.dtype,
                   .threads = kCastThreads,
                   .constants = {{"kDepth", descriptor_.shape.depth}, {"kQuantizes", to_fp8_}}});
}

std::size_t InputCast::workspace_bytes(std::int64_t rows) const {
  WorkspaceCarver carver(0);
  if (needed()) carve(carver, descriptor_.shape.depth, to_fp8_, rows);
  return carver.bytes();
}

Input InputCast::launch(const Kernel& kernel, const kiln_gemm_args& args, CUdeviceptr workspace,
                        const Stream& stream) const {
  const Input given = given_input(args);
  if (!needed()) return given;
  const std::int64_t rows = args.x->shape[0];
  WorkspaceCarver carver(workspace);
  const Input made = carve(carver, descriptor_.shape.depth, to_fp8_, rows);
  const Input& wide = to_fp8_ ? given : made;
  const Input& narrow = to_fp8_ ? made : given;
  const CastParams params{.elements = static_cast<unsigned short*>(wide.values),
                          .element_stride = wide.stride,
                          .bytes = static_cast<unsigned char*>(narrow.values),
                          .byte_stride = narrow.stride,
                          .scales = narrow.scales,
                          .rows = static_cast<int>(rows)};
  kernel.launch(ceil_div(rows * made.stride, std::int64_t{kCastThreads} * kCastThreadValues),
                &params, stream);
  return made;
}

std::vector<Constant> result_constants(const Descriptor& descriptor) {
  return {{"kElementOutputs", descriptor.element_outputs()}, {"kResidual", descriptor.residual}};
}

Results results_of(const Descriptor& descriptor, const kiln_gemm_args& args) {
  Results results{};
  if (!descriptor.float_out) {
    results.elements = address_of<unsigned short>(*args.out);
    results.element_stride = stride_of(*args.out, 0);
  }
  if (const DLTensor* floats = descriptor.float_out ? args.out : args.router_logits) {
    results.floats = address_of<float>(*floats);
    results.float_stride = stride_of(*floats, 0);
  }
  if (args.residual != nullptr) {
    results.residual = address_of(*args.residual);
    results.residual_stride = stride_of(*args.residual, 0);
  }
  return results;
}

gemm::Epilogue epilogue_of(const Descriptor& descriptor, const kiln_gemm_args& args) {
  return {args.bias == nullptr ? nullptr : address_of<const unsigned short>(*args.bias), 0,
          descriptor.shape.activation.limit, descriptor.shape.activation.alpha};
}

const float* weight_scales_of(const kiln_gemm_args& args) {
  return args.weight_scales == nullptr ? nullptr : address_of<const float>(*args.weight_scales);
}

}  // namespace kiln::dense_gemm
