#include "reference/short_conv_problem.h"

#include <kiln/short_conv.h>

#include <numeric>

#include "reference/short_conv.cuh"
#include "reference/state_pool.h"

namespace kiln::reference {
namespace {

using short_conv::Descriptor;

Index gap_of(const ShortConvWorkload& workload) {
  return workload.batch.strided ? 3 * kVectorLength : 0;
}

StatePool::Layout pool_layout(const Descriptor& descriptor, const ShortConvWorkload& workload,
                              Index slots) {
  const Index past = descriptor.taps - 1;
  const Index tap_stride = descriptor.channels + gap_of(workload);
  StatePool::Layout layout{.dtype = dtype_of(descriptor.dtype),
                           .shape = {slots, descriptor.channels, past},
                           .strides = {past * tap_stride, 1, tap_stride},
                           .row_length = kVectorLength};
  if (workload.compact_state) layout.strides = {past * tap_stride, past, 1};
  return layout;
}

class ShortConvProblem final : public Problem {
 public:
  ShortConvProblem(const Descriptor& descriptor, const ShortConvWorkload& workload,
                   const KernelLoader& load)
      : descriptor_(descriptor),
        fill_(load(kernel_spec("fill", descriptor.dtype))),
        convolve_(load(kernel_spec("short_conv", descriptor.dtype))),
        batch_(workload.batch),
        x_(descriptor.dtype, batch_.tokens(), descriptor.channels, 2 * gap_of(workload)),
        out_(descriptor.dtype, batch_.tokens(), descriptor.channels,
             std::gcd(descriptor.channels, 128), gap_of(workload), load),
        pool_(pool_layout(descriptor, workload, batch_.pool_slots()), descriptor.dtype, load) {
    const OwnedStream stream;
    const DLDataType dtype = workload.float_weights ? kFloat32 : dtype_of(descriptor.dtype);
    std::uint64_t draws = 0;
    const auto draw = [&] { return 0.5 * normal(hash(++draws)); };
    weight_ = WeightInput(dtype, {descriptor.channels, descriptor.taps}, draw, stream.handle());
    if (workload.bias) bias_ = WeightInput(dtype, {descriptor.channels}, draw, stream.handle());
    redraw(0, stream.handle());
    args_ = {.size = sizeof args_,
             .x = x_.get(),
             .out = out_.get(),
             .conv_weight = weight_.get(),
             .conv_bias = bias_.get(),
             .conv_state = pool_.get(),
             .q_starts = batch_.q_starts(),
             .state_slots = batch_.state_slots(),
             .has_state = batch_.has_state()};
  }

  [[nodiscard]] const void* args() const override { return &args_; }

  [[nodiscard]] Work work() const override {
    const Index state_rows = std::ssize(batch_.sequences()) * (descriptor_.taps - 1);
    const Index rows = 2 * (batch_.live_tokens() + state_rows) + descriptor_.taps;
    return {.bytes = 2.0 * static_cast<double>(rows) * descriptor_.channels};
  }

  void poison_outputs(CUstream stream) override {
    out_.poison(stream);
    pool_.restore(stream);
  }

  Verdict verify(CUstream stream) override {
    if (!solved_) solve(stream);
    // One rounding of each output, and none of the state.
    const double tolerance = descriptor_.dtype == ElementType::kBf16 ? 4e-3 : 5e-4;
    Verdict verdict = out_.verify(batch_, tolerance, stream);
    pool_.verify(batch_, 0, 0, stream, verdict);
    return verdict;
  }

  void redraw(std::uint64_t seed, CUstream stream) override {
    batch_.draw(seed, stream);
    x_.draw(fill_, batch_, {.seed = 2 * seed}, stream);
    pool_.draw(batch_, 2 * seed + 1, 1, stream);
    solved_ = false;
  }

 private:
  void solve(CUstream stream) {
    const DeviceBuffer sequences = to_device(batch_.sequences(), stream);
    const std::int64_t* strides = pool_.get()->strides;
    launch(convolve_,
           ShortConvParams{.threads = std::ssize(batch_.sequences()) * descriptor_.channels,
                           .sequences = data_of<Sequence>(sequences),
                           .channels = descriptor_.channels,
                           .taps = descriptor_.taps,
                           .silu = descriptor_.silu,
                           .x = x_.rows(),
                           .weight = weight_.floats(),
                           .bias = bias_.floats(),
                           .state = pool_.expected(),
                           .slot_stride = strides[0],
                           .channel_stride = strides[1],
                           .tap_stride = strides[2],
                           .out = out_.blank_expected(stream)},
           stream);
    synchronize(stream);
    solved_ = true;
  }

  Descriptor descriptor_;
  Kernel fill_;
  Kernel convolve_;
  SequenceBatch batch_;
  TokenInput x_;
  TokenOutput out_;
  StatePool pool_;
  WeightInput weight_, bias_;
  kiln_short_conv_args args_{};
  bool solved_ = false;
};

}  // namespace

ShortConvWorkload parse_short_conv_workload(const Json& workload) {
  const Json options = workload.value("options", Json::object());
  const Fields fields(options, "short_conv workload's options",
                      {"q_starts", "state_slots", "padding", "has_state", "strided",
                       "padded_tokens", "bias", "float_weights", "compact_state"});
  return {.batch = parse_state_workload(workload, fields),
          .bias = fields.boolean("bias", true),
          .float_weights = fields.boolean("float_weights", false),
          .compact_state = fields.boolean("compact_state", false)};
}

std::vector<Json> short_conv_edge_workloads() {
  const std::vector<int> ragged = {1, 63, 0, 65, 2, 3, 4, 0, 0, 7, 8, 9, 130, 1};
  const std::vector<int> steps(37, 1);
  return {
      state_workload("1-token", {1}),
      state_workload("no-requests", {}),
      state_workload("no-tokens", {0, 0}),
      state_workload("1-prompt", {300}, {{"state_slots", false}, {"bias", false}}),
      state_workload("steps", steps, {{"padding", true}, {"has_state", "bool"}}),
      state_workload("compact-steps", steps, {{"compact_state", true}, {"q_starts", true}}),
      state_workload("ragged", ragged, {{"has_state", "bool"}, {"float_weights", true}}),
      state_workload("compact-ragged", ragged,
                     {{"compact_state", true}, {"strided", true}, {"has_state", "bool"}}),
      state_workload(
          "padded", ragged,
          {{"padding", true}, {"padded_tokens", 40}, {"strided", true}, {"has_state", "int32"}}),
  };
}

std::unique_ptr<Problem> make_short_conv_problem(const Descriptor& descriptor,
                                                 const ShortConvWorkload& workload,
                                                 const KernelLoader& load) {
  return std::make_unique<ShortConvProblem>(descriptor, workload, load);
}

std::vector<KernelSpec> short_conv_kernels(const Descriptor& descriptor) {
  std::vector<KernelSpec> specs = Output::kernels(descriptor.dtype);
  std::ranges::move(StatePool::kernels(descriptor.dtype), std::back_inserter(specs));
  specs.push_back(kernel_spec("fill", descriptor.dtype));
  specs.push_back(kernel_spec("short_conv", descriptor.dtype));
  return specs;
}

}  // namespace kiln::reference
