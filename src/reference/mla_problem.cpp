#include "reference/mla_problem.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "reference/compare.cuh"
#include "reference/mla_inputs.h"
#include "reference/mla_output.h"

namespace kiln::reference {
namespace {

using mla::Descriptor;

struct Tolerance {
  double row;  // relative L2
  double lse;  // absolute
  float least_rms = 0;
};

Tolerance tolerance_for(const Descriptor& descriptor, const MlaWorkload& workload) {
  const bool bf16 = descriptor.dtype == ElementType::kBf16;
  Tolerance tolerance{bf16 ? 1e-2 : 2e-3, bf16 ? 4e-3 : 1e-3};
  // Kernels round each scaled FP8 value to 16 bits, which moves the logits.
  if (descriptor.group_scales && !descriptor.exponent_scales()) {
    tolerance = {2 * tolerance.row, 5 * tolerance.lse};
  }
  // A sink can shrink a row to fp16's subnormals.
  if (descriptor.sinks && !bf16) tolerance.least_rms = 0x1p-14F;
  // An fp32 logit near -1e5 is a multiple of 2^-7, which moves its weight by up to 1%.
  if (workload.logits == "negative") tolerance.row += 1.5e-2;
  return tolerance;
}

class MlaProblem final : public Problem {
 public:
  MlaProblem(const Descriptor& descriptor, const MlaWorkload& workload, const KernelLoader& load)
      : descriptor_(descriptor),
        tolerance_(tolerance_for(descriptor, workload)),
        inputs_(descriptor, workload, load),
        lse_layout_(mla_token_layout(workload.out_layout, workload.limits().max_tokens,
                                     descriptor.q_heads, 1)),
        out_(descriptor, workload, load) {
    if (workload.lse) {
      lse_ = allocate<float>(end_of(lse_layout_) + kVectorLength);
      lse_view_ = TensorView(lse_.data(), current_device(), kFloat32,
                             {lse_layout_.rows, descriptor.q_heads},
                             {lse_layout_.row_stride, lse_layout_.group_stride});
    }
    const OwnedStream stream;
    std::mt19937_64 random(0);
    poison_outputs(stream.handle());
    inputs_.install(workload.requests, random, stream.handle());
    args_ = inputs_.args();
    args_.out = out_.values();
    args_.out_scale = out_.scales();
    args_.lse = lse_view_.get();
  }

  [[nodiscard]] const void* args() const override { return &args_; }
  [[nodiscard]] Work work() const override { return mla_work(descriptor_, inputs_.batch()); }

  void poison_outputs(CUstream stream) override {
    out_.poison(stream);
    lse_.fill(kPoisonByte, stream);
  }

  Verdict verify(CUstream stream) override {
    synchronize(stream);
    if (!solved_) solve(stream);
    Verdict verdict =
        out_.verify({.compared_rows = live_tokens(),
                     .writable_rows = live_tokens(),
                     .tolerance = tolerance_.row,
                     .name_row = [this](Index token, Index head) { return name_row(token, head); },
                     .least_rms = tolerance_.least_rms},
                    stream);
    if (args_.lse != nullptr) verify_lse(stream, verdict);
    return verdict;
  }

  void redraw(std::uint64_t seed, CUstream stream) override {
    std::mt19937_64 random(seed);
    inputs_.install(inputs_.pool().draw_requests(random), random, stream);
    solved_ = false;
  }

 private:
  [[nodiscard]] Index live_tokens() const { return std::ssize(inputs_.batch().visible); }

  void solve(CUstream stream) {
    const DeviceBuffer lse = allocate<float>(live_tokens() * descriptor_.q_heads);
    inputs_.attend(out_.expected(), data_of<float>(lse), stream);
    expected_lse_ = to_host<float>(lse, stream);
    solved_ = true;
  }

  void verify_lse(CUstream stream, Verdict& verdict) const {
    constexpr unsigned kPoisonWord = 0xffffffffU;
    std::vector<unsigned> words = to_host<unsigned>(lse_, stream);
    Faults faults;
    for (Index row = 0; row < std::ssize(expected_lse_); ++row) {
      const Index token = row / descriptor_.q_heads;
      const Index head = row % descriptor_.q_heads;
      const auto got =
          std::bit_cast<float>(std::exchange(words[lse_layout_.offset(token, head)], kPoisonWord));
      const float expected = expected_lse_[row];
      // A large LSE has few fraction bits.
      const double slack = tolerance_.lse + (std::isinf(expected) ? 0 : 1e-6 * std::abs(expected));
      if (got == expected || std::abs(got - expected) <= slack) continue;
      faults.add(
          [&] { return fmt::format("{}: {}, expected {}", name_row(token, head), got, expected); });
    }
    faults.report("LSE values are wrong", verdict);
    if (std::ranges::count(words, kPoisonWord) != std::ssize(words)) {
      reject(verdict, fmt::format("lse was written outside its {} live tokens", live_tokens()));
    }
  }

  [[nodiscard]] std::string name_row(Index token, Index head) const {
    const std::vector<int>& starts = inputs_.batch().placed.q_starts;
    const auto request = std::ranges::upper_bound(starts, token) - starts.begin() - 1;
    const SlotRange keys = inputs_.batch().visible[token];
    return fmt::format("request {} query {} (token {}, which sees {} keys) head {}", request,
                       token - starts[request], token, keys.end - keys.begin, head);
  }

  Descriptor descriptor_;
  Tolerance tolerance_;
  MlaInputs inputs_;

  Strided lse_layout_;
  MlaOutput out_;
  DeviceBuffer lse_;
  TensorView lse_view_;
  kiln_mla_args args_{};

  bool solved_ = false;
  std::vector<float> expected_lse_;
};

}  // namespace

std::unique_ptr<Problem> make_mla_problem(const Descriptor& descriptor, const MlaWorkload& workload,
                                          const KernelLoader& load) {
  return std::make_unique<MlaProblem>(descriptor, workload, load);
}

std::vector<KernelSpec> mla_kernels(const Descriptor& descriptor) {
  std::vector<KernelSpec> specs = MlaOutput::kernels(descriptor);
  std::ranges::move(MlaCacheTensors::kernels(descriptor), std::back_inserter(specs));
  std::ranges::move(MlaInputs::kernels(descriptor), std::back_inserter(specs));
  return specs;
}

}  // namespace kiln::reference
