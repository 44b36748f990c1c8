#include "reference/delta_rule_problem.h"

#include <fmt/format.h>
#include <kiln/delta_rule.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "driver/driver.h"
#include "reference/delta_rule_inputs.h"
#include "reference/state_pool.h"

namespace kiln::reference {
namespace {

using delta_rule::Descriptor;

// Relative L2. Chunks round their operands to bf16; token by token, only what is stored is rounded.
constexpr double kChunkTolerance = 3e-2;
constexpr double kRoundingTolerance = 1e-2;
constexpr double kFloatTolerance = 2e-4;

// Rounding errors follow the size of a sum's terms. So a row that cancellation makes smaller than
// this share of the others is judged as if it were not.
constexpr double kLeastShareOfRms = 0.5;

// Of a draft's decays, key or update, which are judged apart.
constexpr Index kDraftRun = 64;
constexpr float kLeastDraftRms = 0.05F;

KernelSpec passes_spec(const Descriptor& descriptor) {
  return kernel_spec("delta_rule", descriptor.dtype, {{"kHeadDim", descriptor.head_dim}});
}

// Under "strided", a head's worth of memory follows each head of the output and of the state.
Index spread_of(const DeltaRuleWorkload& workload) { return workload.batch.strided ? 2 : 1; }

StatePool::Layout state_layout(const Descriptor& d, Index slots, Index spread) {
  const Index matrix = Index{d.value_dim} * d.head_dim;
  return {.dtype = d.float_state ? kFloat32 : dtype_of(d.dtype),
          .shape = {slots, d.value_heads, d.value_dim, d.head_dim},
          .strides = {d.value_heads * spread * matrix, spread * matrix, d.head_dim, 1},
          .row_length = matrix};
}

StatePool::Layout window_layout(const Descriptor& d, Index slots, bool strided) {
  const Index length = d.conv_state_length();
  const Index channels = d.conv_channels() + (strided ? kVectorLength : 0);
  // Some engines keep the channels contiguous.
  return {.dtype = dtype_of(d.dtype),
          .shape = {slots, d.conv_channels(), length},
          .strides = {length * channels, strided ? 1 : length, strided ? channels : 1},
          .row_length = kVectorLength};
}

StatePool::Layout draft_layout(const Descriptor& d, Index slots, bool strided) {
  const Index head = d.head_channels() + (strided ? kDraftRun : 0);
  return {.dtype = kFloat32,
          .shape = {slots, d.draft_tokens, d.value_heads, d.head_channels()},
          .strides = {head * d.value_heads * d.draft_tokens, head * d.value_heads, head, 1},
          .row_length = kDraftRun};
}

const DLTensor* tensor_of(const std::optional<StatePool>& pool) {
  return pool ? pool->get() : nullptr;
}

DeltaArray<float> expected_of(const std::optional<StatePool>& pool) {
  return array_like(tensor_of(pool), pool ? pool->expected() : nullptr);
}

struct GateDraw {
  double largest_a_log;
  double bias;
  double bias_deviation;
  float logit_deviation;
};

GateDraw gate_draw(const std::string& decays) {
  const double models_a_log = std::log(16.0);
  if (decays == "strongest") return {models_a_log, 30, 0, 1};
  if (decays == "weak") return {0, -11, 1, 1};
  if (decays == "none") return {0, -40, 0, 1};
  if (decays == "erratic") return {models_a_log, -15, 5, 20};
  return {models_a_log, -3, 2, 1};
}

float beta_shift(const std::string& betas) {
  if (betas == "full") return 12;
  return betas == "faint" ? -7 : 0;
}

// Of the first numbers among `count` on the GPU.
double leading_rms(const float* device_values, Index count, CUstream stream) {
  std::vector<float> values(std::min<Index>(count, 1 << 20));
  if (values.empty()) return 0;
  check(driver().cuMemcpyDtoHAsync(values.data(), reinterpret_cast<CUdeviceptr>(device_values),
                                   values.size() * sizeof(float), stream),
        "reading the reference's output");
  synchronize(stream);
  std::erase_if(values, [](float value) { return std::isnan(value); });
  double squares = 0;
  for (const double value : values) squares += value * value;
  return std::sqrt(squares / std::max<double>(1, static_cast<double>(values.size())));
}

class DeltaRuleProblem final : public Problem {
 public:
  DeltaRuleProblem(const Descriptor& d, const DeltaRuleWorkload& workload, const KernelLoader& load)
      : descriptor_(d),
        workload_(workload),
        fill_(load(kernel_spec("fill", d.dtype))),
        passes_(load(passes_spec(d))),
        batch_(workload.batch),
        q_(d.dtype, workload.batch, d.heads, d.head_dim),
        k_(d.dtype, workload.batch, d.heads, d.head_dim),
        v_(d.dtype, workload.batch, d.value_heads, d.value_dim),
        gate_(d.dtype, workload.batch, d.value_heads, d.head_decay ? 1 : d.head_dim),
        beta_(d.dtype, workload.batch, d.value_heads, 1),
        out_(d.dtype, batch_.tokens(), out_channels(), d.value_dim, workload.batch.strided ? 64 : 0,
             load),
        out_view_(split_into_heads(*out_.get(), d.value_heads, d.value_dim)),
        state_(state_layout(d, batch_.pool_slots(), spread_of(workload)), d.dtype, load) {
    const bool strided = workload.batch.strided;
    if (has_norm()) out_gate_ = HeadInput(d.dtype, workload.batch, d.value_heads, d.value_dim);
    if (d.conv_taps > 0) {
      conv_state_.emplace(window_layout(d, batch_.pool_slots(), strided), d.dtype, load);
    }
    if (d.draft_tokens > 0) {
      drafts_.emplace(draft_layout(d, batch_.pool_slots(), strided), d.dtype, load);
    }
    const OwnedStream stream;
    draw_weights(stream.handle());
    redraw(0, stream.handle());
    bind_arguments();
  }

  [[nodiscard]] const void* args() const override { return &args_; }

  [[nodiscard]] Work work() const override {
    const Descriptor& d = descriptor_;
    const auto tokens = static_cast<double>(batch_.live_tokens());
    const double token_elements =
        2.0 * d.heads * d.head_dim + d.value_heads * ((has_norm() ? 3 : 2) * d.value_dim +
                                                      (d.head_decay ? 1 : d.head_dim) + 1.0);
    const double state = 1.0 * d.value_heads * d.value_dim * d.head_dim;
    const double window = std::max(d.conv_taps - 1, 0) * static_cast<double>(d.conv_channels());
    double bytes = 2 * tokens * token_elements;
    for (const DeltaRequest& request : draft_batch_.requests()) {
      bytes += 2 * (state * (d.float_state ? 4 : 2) + 2 * window) +
               4.0 * (request.drafts + request.accepted) * d.value_heads * d.head_channels();
    }
    return {.bytes = bytes, .flops = 6 * tokens * state};
  }

  void poison_outputs(CUstream stream) override {
    out_.poison(stream);
    state_.restore(stream);
    if (conv_state_) conv_state_->restore(stream);
    if (drafts_) drafts_->restore(stream);
  }

  Verdict verify(CUstream stream) override {
    if (!solved_) solve(stream);
    const bool in_chunks = std::ranges::any_of(batch_.sequences(), [](const Sequence& sequence) {
      return sequence.end - sequence.begin > delta_rule::kLongestStep;
    });
    Verdict verdict =
        out_.verify(batch_, in_chunks ? kChunkTolerance : kRoundingTolerance, stream, least_rms_);
    // The convolution's result may round the other way.
    const double exact = conv_state_ ? kRoundingTolerance : kFloatTolerance;
    const double stored = descriptor_.float_state ? exact : kRoundingTolerance;
    const double state_tolerance = in_chunks ? kChunkTolerance : stored;
    state_.verify(batch_, state_tolerance, 0, stream, verdict);
    check_columns(state_tolerance, stream, verdict);
    if (conv_state_) conv_state_->verify(batch_, 0, 0, stream, verdict);
    if (drafts_) drafts_->verify(batch_, exact, kLeastDraftRms, stream, verdict);
    return verdict;
  }

  void redraw(std::uint64_t seed, CUstream stream) override {
    batch_.draw(seed, stream);
    draft_batch_.draw(descriptor_, workload_, batch_, seed, stream);
    std::uint64_t draws = hash(seed);
    for (const HeadInput* input : {&q_, &k_, &v_, &gate_, &beta_, &out_gate_}) {
      const float deviation = input == &gate_ ? gate_draw(workload_.decays).logit_deviation : 1;
      input->rows().draw(fill_, batch_, {.seed = ++draws, .deviation = deviation}, stream);
    }
    run_pass(kSkew, params(), batch_.tokens() * descriptor_.value_heads, stream);
    state_.draw(batch_, ++draws, 0.25F, stream);
    if (conv_state_) conv_state_->draw(batch_, ++draws, 1, stream);
    if (drafts_) drafts_->draw(batch_, ++draws, 0.5F, stream);
    out_.poison(stream);
    synchronize(stream);
    solved_ = false;
  }

 private:
  [[nodiscard]] bool has_norm() const { return descriptor_.out_norm != delta_rule::kNoNorm; }
  [[nodiscard]] Index out_channels() const {
    return spread_of(workload_) * descriptor_.value_heads * descriptor_.value_dim;
  }
  [[nodiscard]] Index served_heads() const {
    return std::ssize(batch_.sequences()) * descriptor_.value_heads;
  }

  void draw_weights(CUstream stream) {
    const Descriptor& d = descriptor_;
    const GateDraw gate = gate_draw(workload_.decays);
    const Index gap = workload_.batch.strided ? 4 : 0;
    std::uint64_t draws = 0;
    const auto around = [&](double mean, double deviation) {
      return [&draws, mean, deviation] { return mean + deviation * normal(hash(++draws)); };
    };
    const auto a_log = [&] {
      return gate.largest_a_log * static_cast<double>(hash(++draws) >> 11) * 0x1p-53;
    };
    std::vector<Index> gate_shape = {d.value_heads, d.head_dim};
    if (d.head_decay) gate_shape.pop_back();
    const DLDataType dtype = dtype_of(d.dtype);
    a_log_ = {kFloat32, {d.value_heads}, 0, a_log, stream};
    gate_bias_ = {kFloat32, gate_shape, gap, around(gate.bias, gate.bias_deviation), stream};
    if (has_norm()) norm_weight_ = {dtype, {d.value_dim}, 0, around(1, 0.25), stream};
    if (conv_state_) {
      conv_weight_ = {dtype, {d.conv_channels(), d.conv_taps}, gap, around(0, 0.5), stream};
    }
  }

  void bind_arguments() {
    args_ = {.size = sizeof args_,
             .q = q_.get(),
             .k = k_.get(),
             .v = v_.get(),
             .gate = gate_.get(),
             .beta = beta_.get(),
             .out = out_view_.get(),
             .a_log = a_log_.get(),
             .gate_bias = gate_bias_.get(),
             .state = state_.get(),
             .q_starts = batch_.q_starts(),
             .state_slots = batch_.state_slots(),
             .has_state = batch_.has_state(),
             .scale = workload_.scale,
             .max_q_len = workload_.max_q_len,
             .conv_weight = conv_weight_.get(),
             .conv_state = tensor_of(conv_state_),
             .out_gate = out_gate_.get(),
             .norm_weight = norm_weight_.get(),
             .draft_lens = draft_batch_.draft_lens(),
             .accepted_lens = draft_batch_.accepted_lens(),
             .drafts = tensor_of(drafts_)};
  }

  [[nodiscard]] DeltaParams params() const {
    const Descriptor& d = descriptor_;
    DeltaParams params{.heads = d.heads,
                       .value_heads = d.value_heads,
                       .head_dim = d.head_dim,
                       .value_dim = d.value_dim,
                       .conv_taps = d.conv_taps,
                       .float_state = d.float_state,
                       .gate_bound = d.gate_bound,
                       .silu_out_gate = d.out_norm == delta_rule::kSiluGated,
                       .norm_eps = d.norm_eps,
                       .scale = workload_.scale > 0 ? workload_.scale : 1 / std::sqrt(d.head_dim),
                       .beta_shift = beta_shift(workload_.betas),
                       .key_lead = workload_.alike_keys ? 60.0F : 0.0F,
                       .q = q_.array(),
                       .k = k_.array(),
                       .v = v_.array(),
                       .gate = gate_.array(),
                       .beta = beta_.array(),
                       .out_gate = out_gate_.array(),
                       .a_log = a_log_.array(),
                       .gate_bias = gate_bias_.array(),
                       .conv_weight = conv_weight_.array(),
                       .norm_weight = norm_weight_.array(),
                       .state = array_like(state_.get(), state_.expected()),
                       .conv_state = expected_of(conv_state_),
                       .drafts = expected_of(drafts_),
                       .got_state = address_of(*state_.get())};
    draft_batch_.describe(params);
    return params;
  }

  void run_pass(DeltaPass pass, DeltaParams params, Index threads, CUstream stream) const {
    params.pass = pass;
    params.threads = threads;
    launch(passes_, params, stream);
  }

  // It replaces what the pools were drawn as, so it runs once for each draw.
  void solve(CUstream stream) {
    const Descriptor& d = descriptor_;
    const Index rows = batch_.tokens() * d.value_heads;
    DeltaParams solving = params();
    const DeviceBuffer steps = allocate<float>(rows * solving.step_floats());
    solving.steps = data_of<float>(steps);
    solving.out = {out_.blank_expected(stream), out_channels(), out_channels() / d.value_heads, 1};

    run_pass(kActivate, solving, rows, stream);
    if (conv_state_) {
      run_pass(kAdvanceWindows, solving, std::ssize(batch_.sequences()) * solving.channels(),
               stream);
    }
    run_pass(kRecur, solving, served_heads() * d.value_dim, stream);
    if (drafts_) run_pass(kKeepDrafts, solving, served_heads(), stream);
    if (has_norm()) run_pass(kNormalise, solving, rows, stream);
    synchronize(stream);
    least_rms_ = static_cast<float>(
        kLeastShareOfRms * leading_rms(solving.out.data, batch_.tokens() * out_channels(), stream));
    solved_ = true;
  }

  void check_columns(double tolerance, CUstream stream, Verdict& verdict) const {
    const Descriptor& d = descriptor_;
    const DeviceBuffer buffer = allocate<float>(served_heads() * d.head_dim);
    DeltaParams comparing = params();
    comparing.column_errors = data_of<float>(buffer);
    run_pass(kCompareColumns, comparing, served_heads() * d.head_dim, stream);
    const std::vector<float> errors = to_host<float>(buffer, stream);
    Faults faults;
    for (Index i = 0; i < std::ssize(errors); ++i) {
      verdict.worst_row_error = std::max<double>(verdict.worst_row_error, errors[i]);
      if (errors[i] <= tolerance) continue;
      faults.add([&] {
        return fmt::format("slot {}, head {}, key channel {}: error {:.3g}",
                           batch_.sequences()[i / d.head_dim / d.value_heads].slot,
                           i / d.head_dim % d.value_heads, i % d.head_dim, errors[i]);
      });
    }
    faults.report(fmt::format("columns of state are off by more than {:.2g}", tolerance), verdict);
  }

  Descriptor descriptor_;
  DeltaRuleWorkload workload_;
  Kernel fill_;
  Kernel passes_;
  SequenceBatch batch_;
  DraftBatch draft_batch_;
  HeadInput q_, k_, v_, gate_, beta_, out_gate_;
  SpacedWeights a_log_, gate_bias_, norm_weight_, conv_weight_;
  TokenOutput out_;
  TensorView out_view_;
  StatePool state_;
  std::optional<StatePool> conv_state_, drafts_;
  kiln_delta_rule_args args_{};
  float least_rms_ = 0;
  bool solved_ = false;
};

}  // namespace

std::vector<KernelSpec> delta_rule_kernels(const Descriptor& descriptor) {
  std::vector<KernelSpec> kernels = Output::kernels(descriptor.dtype);
  std::ranges::move(StatePool::kernels(descriptor.dtype), std::back_inserter(kernels));
  kernels.push_back(kernel_spec("fill", descriptor.dtype));
  kernels.push_back(passes_spec(descriptor));
  return kernels;
}

std::unique_ptr<Problem> make_delta_rule_problem(const Descriptor& descriptor,
                                                 const DeltaRuleWorkload& workload,
                                                 const KernelLoader& load) {
  return std::make_unique<DeltaRuleProblem>(descriptor, workload, load);
}

}  // namespace kiln::reference
