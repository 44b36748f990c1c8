#include "reference/gemm_problem.h"

#include <fmt/format.h>
#include <kiln/gemm.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "ops/dense_gemm/descriptor.h"
#include "reference/compare.cuh"
#include "reference/expert_weights.h"
#include "reference/float_output.h"
#include "reference/gemm.cuh"
#include "reference/host_tensor.h"
#include "reference/token_workload.h"

namespace kiln::reference {
namespace {

using dense_gemm::Descriptor;

constexpr float kFp8Rms = 100;  // of drawn codes

struct Workload {
  int tokens;
  bool omit_residual;
  WeightOptions weights;
};

Workload parse_workload(const Json& workload) {
  const Json options = workload.value("options", Json::object());
  const Fields fields(options, "gemm workload's options",
                      {"strided", "omit_bias", "omit_residual"});
  return {parse_tokens(workload, "gemm workload"), fields.boolean("omit_residual", false),
          parse_weight_options(fields)};
}

// The tensor of a set's only expert.
DLTensor without_experts(const DLTensor* tensor) {
  if (tensor == nullptr) return {.device = {.device_type = kDLCPU}};
  DLTensor inner = *tensor;
  --inner.ndim;
  ++inner.shape;
  ++inner.strides;
  return inner;
}

TensorView view_of(const DeviceBuffer& buffer, DLDataType dtype, const Strided& layout) {
  return {buffer.data(),          current_device(), dtype, {layout.rows, layout.width},
          {layout.row_stride, 1}, layout.first};
}

class GemmProblem final : public Problem {
 public:
  GemmProblem(const Descriptor& descriptor, const Workload& workload, const KernelLoader& load)
      : descriptor_(descriptor),
        workload_(workload),
        fill_(load(kernel_spec("fill", shape().dtype))),
        input_(load(kernel_spec("gemm_input", shape().dtype))),
        output_(load(kernel_spec("gemm_output", shape().dtype))),
        elements_(rows_layout(descriptor.float_out ? 0 : tokens(), descriptor.outputs(), 1),
                  shape().dtype, load),
        floats_(tokens(), shape().outputs - descriptor.element_outputs(), gap(1)),
        x_layout_(rows_layout(tokens(), shape().depth, 3)),
        residual_layout_(rows_layout(tokens(), descriptor.outputs(), 2)),
        weights_(shape(), workload.weights, kTokenBound, load),
        weight_(without_experts(weights_.args().values)),
        weight_scales_(without_experts(weights_.args().scales)),
        bias_(without_experts(weights_.args().bias)),
        x_(allocate<Byte>(end_of(x_layout_) * bytes_of(x_format()))),
        x_view_(view_of(x_, dtype_of(x_format(), shape().dtype), x_layout_)),
        elements_view_(view_of(elements_.buffer(), dtype_of(shape().dtype), elements_.layout())),
        floats_view_(view_of(floats_.buffer(), kFloat32, floats_.layout())) {
    if (descriptor.residual && !workload.omit_residual) {
      residual_ = allocate<Byte>(end_of(residual_layout_) * out_dtype().bits / 8);
      residual_view_ = view_of(residual_, out_dtype(), residual_layout_);
    }
    const OwnedStream stream;
    redraw(0, stream.handle());
    poison_outputs(stream.handle());
    stream.synchronize();
    args_ = {.size = sizeof args_,
             .x = x_view_.get(),
             .out = descriptor.float_out ? floats_view_.get() : elements_view_.get(),
             .weight = &weight_,
             .weight_scales = shape().is_fp8() ? &weight_scales_ : nullptr,
             .x_scales = x_scales_.get(),
             .bias = bias_.data != nullptr ? &bias_ : nullptr,
             .residual = residual_view_.get(),
             .router_logits = descriptor.router_outputs > 0 ? floats_view_.get() : nullptr};
  }

  [[nodiscard]] const void* args() const override { return &args_; }

  [[nodiscard]] Work work() const override {
    const double out_bytes = 2.0 * descriptor_.element_outputs() + 4.0 * floats_.layout().width;
    const double row_bytes = static_cast<double>(shape().depth * bytes_of(x_format())) +
                             out_bytes * (args_.residual != nullptr ? 2 : 1);
    return {expert_bytes(shape()) + tokens() * row_bytes, tokens() * row_flops(shape())};
  }

  void poison_outputs(CUstream stream) override {
    elements_.buffer().fill(kPoisonByte, stream);
    floats_.buffer().fill(kPoisonByte, stream);
  }

  Verdict verify(CUstream stream) override {
    synchronize(stream);
    if (!solved_) solve(stream);
    Verdict verdict = elements_.verify(
        {.compared_rows = elements_.layout().rows,
         .writable_rows = elements_.layout().rows,
         .tolerance = tolerance(false),
         .name_row = [](Index row, Index) { return fmt::format("token {}", row); }},
        stream);
    floats_.verify(descriptor_.float_out ? "out" : "router_logits", tolerance(true), stream,
                   verdict);
    return verdict;
  }

  void redraw(std::uint64_t seed, CUstream stream) override {
    std::mt19937 random(seed);
    x_.fill(kPoisonByte, stream);
    fill_rows(fill_, x_, x_layout_, leading_rows(x_layout_, tokens()),
              {.seed = seed, .deviation = descriptor_.fp8_x ? kFp8Rms : 1, .format = x_format()},
              stream);
    if (descriptor_.fp8_x) draw_x_scales(random, stream);
    if (residual_view_.get() != nullptr) draw_residual(random, stream);
    solved_ = false;
  }

 private:
  [[nodiscard]] const gemm::Shape& shape() const { return descriptor_.shape; }
  [[nodiscard]] int tokens() const { return workload_.tokens; }
  [[nodiscard]] Format x_format() const {
    return descriptor_.fp8_x ? Format::kE4m3 : Format::kElement;
  }
  [[nodiscard]] DLDataType out_dtype() const {
    return descriptor_.float_out ? kFloat32 : dtype_of(shape().dtype);
  }
  [[nodiscard]] Index gap(Index units) const { return workload_.weights.strided ? 16 * units : 0; }
  [[nodiscard]] Strided rows_layout(Index rows, Index width, Index gap_units) const {
    return gapped_layout(rows, 1, width, gap(gap_units));
  }

  [[nodiscard]] double tolerance(bool of_floats) const {
    if (shape().is_fp8() && !descriptor_.fp8_x) return tolerance_of(shape());
    // Tensor cores truncate as they add, which costs a sum of 16,384 products about 2e-5. FP8 ones
    // keep fewer bits, and where there are none, an FP8 input is rounded to 16 bits.
    if (of_floats && !shape().is_fp8()) return 2e-4;
    return shape().dtype == ElementType::kBf16 ? 8e-3 : 2e-3;
  }

  // Strided, a block's scales lie together, as DeepGEMM's callers keep them.
  void draw_x_scales(std::mt19937& random, CUstream stream) {
    const std::int64_t blocks = weights_.stored().depth_blocks();
    HostTensor<float> scales{
        std::vector<float>(tokens() * blocks), {tokens(), blocks}, {blocks, 1}};
    if (workload_.weights.strided) scales.strides = {1, tokens()};
    std::uniform_real_distribution<float> exponent(-1, 1);
    for (float& scale : scales.values) scale = std::exp2(exponent(random)) / kFp8Rms;
    x_scales_.assign(scales, stream);
  }

  void draw_residual(std::mt19937& random, CUstream stream) const {
    if (!descriptor_.float_out) {
      residual_.fill(kPoisonByte, stream);
      fill_rows(fill_, residual_, residual_layout_, leading_rows(residual_layout_, tokens()),
                {.seed = random()}, stream);
      return;
    }
    std::vector<float> values(end_of(residual_layout_));
    std::uniform_real_distribution<float> uniform(-2, 2);
    for (float& value : values) value = uniform(random);
    upload(residual_, values, stream);
  }

  void solve(CUstream stream) {
    const Index values = Index{tokens()} * shape().depth;
    const DeviceBuffer x = allocate<float>(values);
    const DLTensor* scales = x_scales_.get();
    launch(input_,
           GemmInputParams{.threads = values / kVectorLength,
                           .x = x_.data(),
                           .format = static_cast<int>(x_format()),
                           .x_stride = x_layout_.row_stride,
                           .depth = shape().depth,
                           .scales = data_of<float>(x_scales_.buffer()),
                           .scale_row_stride = scales != nullptr ? scales->strides[0] : 0,
                           .scale_block_stride = scales != nullptr ? scales->strides[1] : 0,
                           .values = data_of<float>(x)},
           stream);
    const auto project = [&](int first, int end, const DeviceBuffer& expected) {
      launch(output_,
             GemmOutputParams{
                 .threads = (Index{tokens()} + kTileTokens - 1) / kTileTokens * (end - first),
                 .tokens = tokens(),
                 .first_output = first,
                 .outputs = end - first,
                 .x = data_of<float>(x),
                 .weights = weights_.stored(),
                 .nonlinearity = nonlinearity_of(shape().activation),
                 .element_residual = descriptor_.float_out ? nullptr : data_of<Bits>(residual_),
                 .float_residual = descriptor_.float_out ? data_of<float>(residual_) : nullptr,
                 .residual_stride = residual_layout_.row_stride,
                 .out = data_of<float>(expected)},
             stream);
    };
    project(0, descriptor_.element_outputs(), elements_.expected());
    project(descriptor_.element_outputs(), shape().outputs, floats_.expected());
    synchronize(stream);
    solved_ = true;
  }

  Descriptor descriptor_;
  Workload workload_;
  Kernel fill_, input_, output_;
  Output elements_;
  FloatOutput floats_;
  Strided x_layout_, residual_layout_;
  ExpertWeights weights_;
  DLTensor weight_, weight_scales_, bias_;
  DeviceBuffer x_, residual_;
  TensorView x_view_, elements_view_, floats_view_, residual_view_;
  UploadedTensor x_scales_;
  kiln_gemm_args args_{};
  bool solved_ = false;
};

}  // namespace

std::unique_ptr<Problem> make_gemm_problem(const Json& descriptor, const Json& workload,
                                           const KernelLoader& load) {
  return std::make_unique<GemmProblem>(dense_gemm::parse_descriptor(descriptor),
                                       parse_workload(workload), load);
}

std::vector<Json> gemm_edge_workloads(const Json& descriptor) {
  std::vector<Json> workloads = {
      token_workload("1-token", 1),      token_workload("no-tokens", 0),
      token_workload("33-tokens", 33),   token_workload("strided", 131, {{"strided", true}}),
      token_workload("777-tokens", 777),
  };
  const Descriptor parsed = dense_gemm::parse_descriptor(descriptor);
  if (parsed.shape.bias || parsed.residual) {
    workloads.push_back(
        token_workload("omitted", 50, {{"omit_bias", true}, {"omit_residual", true}}));
  }
  return workloads;
}

std::vector<KernelSpec> gemm_kernels(const Json& descriptor) {
  const gemm::Shape shape = dense_gemm::parse_descriptor(descriptor).shape;
  std::vector<KernelSpec> specs = Output::kernels(shape.dtype);
  specs.push_back(kernel_spec("gemm_input", shape.dtype));
  specs.push_back(kernel_spec("gemm_output", shape.dtype));
  std::ranges::move(ExpertWeights::kernels(shape), std::back_inserter(specs));
  return specs;
}

Limits gemm_limits(const Json& workload) { return {.max_tokens = parse_workload(workload).tokens}; }

}  // namespace kiln::reference
