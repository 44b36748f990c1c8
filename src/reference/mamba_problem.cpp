#include "reference/mamba_problem.h"

#include <kiln/mamba.h>

#include <cmath>
#include <numeric>

#include "reference/mamba.cuh"
#include "reference/state_pool.h"

namespace kiln::reference {
namespace {

using mamba::Descriptor;

constexpr float kNormEps = 1e-5F;
// Products of tiny steps leave fp16's normal range.
constexpr float kLeastRms = 1e-3F;

KernelSpec scan_spec(const Descriptor& descriptor) {
  return kernel_spec("mamba_scan", descriptor.dtype,
                     {{"kStateDim", descriptor.state_dim}, {"kMamba1", descriptor.version == 1}});
}

// All are relative L2. Errors of arithmetic are in proportion to a sum's terms, and stay when those
// cancel: after a large step the state is near x b^T, and dot(b, c) can vanish for a whole head.
// Rounding a result is in proportion to the result, so cancellation excuses none of that.
struct Tolerance {
  double arithmetic;
  double out;
  double state;
};

Tolerance tolerance_for(const Descriptor& descriptor, const MambaWorkload& workload) {
  const double rounding = descriptor.dtype == ElementType::kBf16 ? 0x1p-8 : 0x1p-11;
  // Mamba-2's chunks round the operands of their products. All else is in floats.
  const bool chunks = descriptor.version == 2 && workload.batch.q_starts;
  const double arithmetic = chunks ? 2 * rounding + 5e-4 : workload.batch.q_starts ? 5e-4 : 5e-5;
  return {.arithmetic = arithmetic,
          .out = arithmetic + (descriptor.norm_groups > 0 ? 2 : 1) * rounding,
          .state = arithmetic + (descriptor.float_state ? 0 : rounding)};
}

StatePool::Layout pool_layout(const Descriptor& descriptor, bool strided, Index slots) {
  const Index values = descriptor.state_dim;
  const Index slot_stride = descriptor.slot_values() + (strided ? 5 * values : 0);
  StatePool::Layout layout{.dtype = descriptor.float_state ? kFloat32 : dtype_of(descriptor.dtype),
                           .shape = {slots, descriptor.heads, values},
                           .strides = {slot_stride, descriptor.head_dim * values, 1},
                           .row_length = values};
  if (descriptor.version == 2) {
    layout.shape.insert(layout.shape.begin() + 2, descriptor.head_dim);
    layout.strides.insert(layout.strides.begin() + 2, values);
  }
  return layout;
}

class MambaProblem final : public Problem {
 public:
  MambaProblem(const Descriptor& descriptor, const MambaWorkload& workload,
               const KernelLoader& load)
      : descriptor_(descriptor),
        workload_(workload),
        tolerance_(tolerance_for(descriptor, workload)),
        fill_(load(kernel_spec("fill", descriptor.dtype))),
        scan_(load(scan_spec(descriptor))),
        batch_(workload.batch),
        out_(descriptor.dtype, batch_.tokens(), descriptor.channels(),
             descriptor.version == 1 ? std::gcd(descriptor.channels(), 128) : descriptor.head_dim,
             workload.batch.strided ? kVectorLength : 0, load),
        pool_(pool_layout(descriptor, workload.batch.strided, batch_.pool_slots()),
              descriptor.dtype, load) {
    if (descriptor.norm_groups > 0) norm_ = load(kernel_spec("mamba_norm", descriptor.dtype));
    const OwnedStream stream;
    allocate_inputs();
    draw_weights(stream.handle());
    redraw(0, stream.handle());
    args_ = {.size = sizeof args_,
             .x = x_.get(),
             .out = out_.get(),
             .dt = dt_.get(),
             .b = b_.get(),
             .c = c_.get(),
             .z = z_.get(),
             .a = a_.get(),
             .dt_bias = dt_bias_.get(),
             .skip = skip_.get(),
             .state = pool_.get(),
             .q_starts = batch_.q_starts(),
             .state_slots = batch_.state_slots(),
             .has_state = batch_.has_state(),
             .dt_min = workload.limited ? 0.005F : 0,
             .dt_max = workload.limited ? 0.05F : 0,
             .max_q_len = workload.max_q_len,
             .norm_eps = kNormEps,
             .norm_weight = norm_weight_.get()};
  }

  [[nodiscard]] const void* args() const override { return &args_; }

  [[nodiscard]] Work work() const override {
    const auto tokens = static_cast<double>(batch_.live_tokens());
    const double token_elements = (descriptor_.gate ? 3.0 : 2.0) * descriptor_.channels() +
                                  descriptor_.heads +
                                  2.0 * descriptor_.groups * descriptor_.state_dim;
    double state_passes = 0;
    for (const Sequence& sequence : batch_.sequences()) {
      if (sequence.end > sequence.begin) state_passes += sequence.has_state ? 2 : 1;
    }
    const double values = descriptor_.slot_values();
    return {.bytes = 2 * tokens * token_elements +
                     state_passes * values * descriptor_.state_value_bytes(),
            .flops = 4 * tokens * values};
  }

  void poison_outputs(CUstream stream) override {
    out_.poison(stream);
    pool_.restore(stream);
  }

  Verdict verify(CUstream stream) override {
    if (!solved_) solve(stream);
    Verdict verdict =
        out_.verify(batch_, tolerance_.out, stream, kLeastRms, data_of<float>(term_sizes_));
    pool_.verify(batch_, tolerance_.state, kLeastRms, stream, verdict);
    return verdict;
  }

  void redraw(std::uint64_t seed, CUstream stream) override {
    batch_.draw(seed, stream);
    std::uint64_t draws = 8 * seed;
    for (const TokenInput* input : {&x_, &b_, &c_, &z_}) {
      input->draw(fill_, batch_, {.seed = ++draws}, stream);
    }
    const float dt_deviation = workload_.decay == "erratic" ? 7 : 1;
    dt_.draw(fill_, batch_, {.seed = ++draws, .deviation = dt_deviation}, stream);
    pool_.draw(batch_, ++draws, 0.25F, stream);
    solved_ = false;
  }

 private:
  void allocate_inputs() {
    const bool strided = workload_.batch.strided;
    const auto input = [&](Index width, Index vectors_of_gap) {
      return TokenInput(descriptor_.dtype, batch_.tokens(), width,
                        strided ? vectors_of_gap * kVectorLength : 0);
    };
    x_ = input(descriptor_.channels(), 2);
    b_ = input(Index{descriptor_.groups} * descriptor_.state_dim, 3);
    c_ = input(Index{descriptor_.groups} * descriptor_.state_dim, 4);
    if (descriptor_.gate) z_ = input(descriptor_.channels(), 5);
    dt_ = strided && descriptor_.version == 2
              ? TokenInput(descriptor_.dtype, batch_.tokens(), descriptor_.heads, 0, 1, 2)
              : input(descriptor_.heads, 6);
  }

  void draw_weights(CUstream stream) {
    std::mt19937_64 random(1);
    const auto uniform = [&](double low, double high) {
      return std::uniform_real_distribution(low, high)(random);
    };
    const bool strong = workload_.decay == "strong";
    const double rate = workload_.decay == "weak" ? -1e-4 : strong ? -4 : -1;
    std::vector<Index> a_shape = {descriptor_.heads};
    if (descriptor_.version == 1) a_shape.push_back(descriptor_.state_dim);
    a_ = WeightInput(kFloat32, a_shape, [&] { return rate * uniform(1, 16); }, stream);
    if (!workload_.bare) {
      // Steps from 1e-3 to 0.1, or near 8.
      const auto bias = [&] { return strong ? 8 : uniform(std::log(1e-3), std::log(0.1)); };
      dt_bias_ = WeightInput(kFloat32, {descriptor_.heads}, bias, stream);
      skip_ = WeightInput(kFloat32, {descriptor_.heads}, [&] { return uniform(-.4, .4); }, stream);
    }
    if (descriptor_.norm_groups > 0) {
      norm_weight_ = WeightInput(
          workload_.float_norm ? kFloat32 : dtype_of(descriptor_.dtype), {descriptor_.channels()},
          [&] { return uniform(0.5, 1.5); }, stream);
    }
  }

  void solve(CUstream stream) {
    const DeviceBuffer sequences = to_device(batch_.sequences(), stream);
    const Index channels = descriptor_.channels();
    float* out = out_.blank_expected(stream);
    term_sizes_ = allocate<float>(batch_.tokens() * channels);
    term_sizes_.fill(0, stream);
    launch(scan_,
           MambaParams{.threads = std::ssize(batch_.sequences()) * channels,
                       .sequences = data_of<Sequence>(sequences),
                       .channels = channels,
                       .head_dim = descriptor_.head_dim,
                       .group_channels = channels / descriptor_.groups,
                       .x = x_.rows(),
                       .dt = dt_.rows(),
                       .b = b_.rows(),
                       .c = c_.rows(),
                       .z = z_.rows(),
                       .dt_head_stride = dt_.get()->strides[1],
                       .a = a_.floats(),
                       .dt_bias = dt_bias_.floats(),
                       .skip = skip_.floats(),
                       .dt_min = args_.dt_min,
                       .dt_max = args_.dt_max,
                       .state = pool_.expected(),
                       .slot_stride = pool_.get()->strides[0],
                       .out = out,
                       .term_sizes = data_of<float>(term_sizes_),
                       .term_share = static_cast<float>(tolerance_.arithmetic / tolerance_.out)},
           stream);
    if (descriptor_.norm_groups > 0) {
      launch(norm_,
             MambaNormParams{.threads = batch_.tokens() * descriptor_.norm_groups,
                             .out = out,
                             .term_sizes = data_of<float>(term_sizes_),
                             .groups = descriptor_.norm_groups,
                             .width = channels / descriptor_.norm_groups,
                             .weight = norm_weight_.floats(),
                             .eps = kNormEps},
             stream);
    }
    synchronize(stream);
    solved_ = true;
  }

  Descriptor descriptor_;
  MambaWorkload workload_;
  Tolerance tolerance_;
  Kernel fill_;
  Kernel scan_;
  Kernel norm_;
  SequenceBatch batch_;
  TokenInput x_, dt_, b_, c_, z_;
  WeightInput a_, dt_bias_, skip_, norm_weight_;
  TokenOutput out_;
  DeviceBuffer term_sizes_;
  StatePool pool_;
  kiln_mamba_args args_{};
  bool solved_ = false;
};

}  // namespace

std::unique_ptr<Problem> make_mamba_problem(const Descriptor& descriptor,
                                            const MambaWorkload& workload,
                                            const KernelLoader& load) {
  return std::make_unique<MambaProblem>(descriptor, workload, load);
}

std::vector<KernelSpec> mamba_kernels(const Descriptor& descriptor) {
  std::vector<KernelSpec> specs = Output::kernels(descriptor.dtype);
  std::ranges::move(StatePool::kernels(descriptor.dtype), std::back_inserter(specs));
  specs.push_back(kernel_spec("fill", descriptor.dtype));
  specs.push_back(scan_spec(descriptor));
  if (descriptor.norm_groups > 0) specs.push_back(kernel_spec("mamba_norm", descriptor.dtype));
  return specs;
}

}  // namespace kiln::reference
