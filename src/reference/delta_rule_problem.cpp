#include "reference/delta_rule_problem.h"

#include <fmt/format.h>
#include <kiln/delta_rule.h>

#include <cmath>

#include "reference/delta_rule_pools.h"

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

KernelSpec pass_spec(const Descriptor& descriptor, DeltaPass pass) {
  return kernel_spec(
      "delta_rule", pass == kRecur ? ElementType::kBf16 : descriptor.dtype,
      {{"kPass", int{pass}}, {"kHeadDim", pass == kRecur ? descriptor.head_dim : 1}});
}

Strided out_layout(const Descriptor& descriptor, const DeltaRuleWorkload& workload) {
  const Index head_stride = descriptor.value_dim + (workload.strided ? kVectorLength : 0);
  return {.rows = workload.limits().max_tokens,
          .groups = descriptor.value_heads,
          .width = descriptor.value_dim,
          .row_stride = descriptor.value_heads * head_stride + (workload.strided ? 64 : 0),
          .group_stride = head_stride};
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

class DeltaRuleProblem final : public Problem {
 public:
  DeltaRuleProblem(const Descriptor& descriptor, const DeltaRuleWorkload& workload,
                   const KernelLoader& load)
      : descriptor_(descriptor),
        workload_(workload),
        tokens_(workload.limits().max_tokens),
        pools_(descriptor, workload),
        fill_(load(kernel_spec("fill", descriptor.dtype))),
        out_(out_layout(descriptor, workload), descriptor.dtype, load) {
    for (int pass = kDrawStates; pass <= kCompareStates; ++pass) {
      passes_.push_back(load(pass_spec(descriptor, static_cast<DeltaPass>(pass))));
    }
    allocate_tokens();
    allocate_parameters();
    const OwnedStream stream;
    redraw(0, stream.handle());
    bind_arguments();
  }

  [[nodiscard]] const void* args() const override { return &args_; }

  [[nodiscard]] Work work() const override {
    const Descriptor& d = descriptor_;
    const auto tokens = static_cast<double>(tokens_);
    const int value_rows = d.out_norm == delta_rule::kNoNorm ? 2 : 3;
    const double token_elements =
        2.0 * d.heads * d.head_dim +
        d.value_heads * (value_rows * d.value_dim + (d.head_decay ? 1 : d.head_dim) + 1.0);
    const double state = 1.0 * d.value_heads * d.value_dim * d.head_dim;
    const double states = 2.0 * static_cast<double>(batch_.served.size());
    return {.bytes = 2 * tokens * token_elements + states * state * (d.float_state ? 4 : 2),
            .flops = 6 * tokens * state};
  }

  void poison_outputs(CUstream stream) override {
    out_.buffer().fill(kPoisonByte, stream);
    pools_.restore(stream);
  }

  Verdict verify(CUstream stream) override {
    const bool in_chunks = longest() > delta_rule::kLongestStep;
    Verdict verdict =
        out_.verify({.compared_rows = tokens_,
                     .writable_rows = tokens_,
                     .tolerance = in_chunks ? kChunkTolerance : kRoundingTolerance,
                     .name_row = [&](Index token, Index head) { return name_row(token, head); },
                     .least_rms = least_rms_},
                    stream);
    // The convolution's result may round the other way.
    const double exact = descriptor_.conv_taps > 0 ? kRoundingTolerance : kFloatTolerance;
    const double stored = descriptor_.float_state ? exact : kRoundingTolerance;
    run_pass(kCompareStates, reference_params(), pools_.state_columns(), stream);
    pools_.check_states(in_chunks ? kChunkTolerance : stored, stream, verdict);
    if (descriptor_.conv_taps > 0)
      pools_.check_conv_state(batch_, {&q_, &k_, &v_}, stream, verdict);
    if (descriptor_.draft_tokens > 0) pools_.check_drafts(batch_, steps_, exact, stream, verdict);
    return verdict;
  }

  void redraw(std::uint64_t seed, CUstream stream) override {
    draws_ = hash(seed);
    batch_ = DeltaRuleBatch(descriptor_, workload_, seed);
    if (!workload_.implicit) {
      q_starts_.assign(batch_.q_starts, stream);
      state_slots_.assign(batch_.state_slots, stream);
    }
    if (workload_.states != "all") has_state_.assign(batch_.has_state, stream);
    if (descriptor_.draft_tokens > 0) {
      draft_lens_.assign(batch_.draft_lens, stream);
      accepted_lens_.assign(batch_.accepted_lens, stream);
    }
    draw_tokens(stream);
    draw_parameters(stream);
    pools_.draw(batch_, ++draws_, stream);
    run_reference(stream);
    poison_outputs(stream);
    synchronize(stream);
  }

 private:
  [[nodiscard]] DLDataType dtype() const { return dtype_of(descriptor_.dtype); }
  [[nodiscard]] int gate_width() const { return descriptor_.head_decay ? 1 : descriptor_.head_dim; }
  [[nodiscard]] int longest() const {
    return workload_.lengths.empty() ? 0 : std::ranges::max(workload_.lengths);
  }

  void allocate_tokens() {
    const Descriptor& d = descriptor_;
    const auto tensor = [&](int heads, int width) {
      return TokenTensor(dtype(), tokens_, heads, width, workload_.strided);
    };
    q_ = tensor(d.heads, d.head_dim);
    k_ = tensor(d.heads, d.head_dim);
    v_ = tensor(d.value_heads, d.value_dim);
    gate_ = tensor(d.value_heads, gate_width());
    beta_ = tensor(d.value_heads, 1);
    if (d.out_norm != delta_rule::kNoNorm) out_gate_ = tensor(d.value_heads, d.value_dim);
    const Strided& out = out_.layout();
    out_view_ = TensorView(out_.buffer().data(), current_device(), dtype(),
                           {out.rows, out.groups, out.width}, {out.row_stride, out.group_stride, 1},
                           out.first);
  }

  void allocate_parameters() {
    const Descriptor& d = descriptor_;
    const Index gap = workload_.strided ? 4 : 0;
    a_log_ = {kFloat32, {d.value_heads}};
    gate_bias_ = d.head_decay ? SmallTensor(kFloat32, {d.value_heads})
                              : SmallTensor(kFloat32, {d.value_heads, d.head_dim}, gap);
    if (d.out_norm != delta_rule::kNoNorm) norm_weight_ = {dtype(), {d.value_dim}};
    if (d.conv_taps > 0) conv_weight_ = {dtype(), {d.conv_channels(), d.conv_taps}, gap};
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
             .state = pools_.state(),
             .q_starts = q_starts_.get(),
             .state_slots = state_slots_.get(),
             .has_state = has_state_.get(),
             .scale = workload_.scale,
             .max_q_len = workload_.max_q_len < 0 ? longest() : workload_.max_q_len,
             .conv_weight = conv_weight_.get(),
             .conv_state = pools_.conv_state.get(),
             .out_gate = out_gate_.get(),
             .norm_weight = norm_weight_.get(),
             .draft_lens = draft_lens_.get(),
             .accepted_lens = accepted_lens_.get(),
             .drafts = pools_.drafts.get()};
  }

  void draw_tokens(CUstream stream) {
    for (TokenTensor* tensor : {&q_, &v_, &out_gate_}) {
      tensor->draw(fill_, batch_, ++draws_, 1, 0, stream);
    }
    k_.draw(fill_, batch_, ++draws_, 1, workload_.alike_keys ? 60 : 0, stream);
    gate_.draw(fill_, batch_, ++draws_, gate_draw(workload_.decays).logit_deviation, 0, stream);
    const float faint = workload_.betas == "faint" ? -7 : 0;
    beta_.draw_on_host(batch_, ++draws_, workload_.betas == "full" ? 12 : faint, 1, stream);
  }

  void draw_parameters(CUstream stream) {
    const GateDraw gate = gate_draw(workload_.decays);
    a_log_.draw([&](Index) { return gate.largest_a_log * uniform(hash(++draws_)); }, stream);
    gate_bias_.draw([&](Index) { return gate.bias + gate.bias_deviation * normal(hash(++draws_)); },
                    stream);
    norm_weight_.draw([&](Index) { return 1 + normal(hash(++draws_)) / 4; }, stream);
    conv_weight_.draw([&](Index) { return normal(hash(++draws_)) / 2; }, stream);
  }

  [[nodiscard]] DeltaParams reference_params() const {
    const Descriptor& d = descriptor_;
    return {.heads = d.heads,
            .value_heads = d.value_heads,
            .head_dim = d.head_dim,
            .value_dim = d.value_dim,
            .conv_taps = d.conv_taps,
            .draft_tokens = d.draft_tokens,
            .gate_bound = d.gate_bound,
            .silu_out_gate = d.out_norm == delta_rule::kSiluGated,
            .norm_eps = d.norm_eps,
            .scale = workload_.scale > 0 ? workload_.scale : 1 / std::sqrt(d.head_dim),
            .q = q_.input(),
            .k = k_.input(),
            .v = v_.input(),
            .gate = gate_.input(),
            .beta = beta_.input(),
            .out_gate = out_gate_.input(),
            .a_log = a_log_.floats(),
            .gate_bias = gate_bias_.floats(),
            .conv_weight = conv_weight_.floats(),
            .conv_state = pools_.conv_state.floats(),
            .norm_weight = norm_weight_.floats(),
            .drafts = pools_.drafts.floats(),
            .pool = pools_.state_params()};
  }

  void run_pass(DeltaPass pass, DeltaParams params, Index threads, CUstream stream) const {
    params.threads = threads;
    launch(passes_[pass], params, stream);
  }

  // It reads the pools, so it cannot wait until a run has changed them.
  void run_reference(CUstream stream) {
    const Descriptor& d = descriptor_;
    const Index rows = tokens_ * d.value_heads;
    DeltaParams params = reference_params();
    const DeviceBuffer requests = to_device(batch_.served, stream);
    const DeviceBuffer request_of_token = to_device(batch_.request_of_token, stream);
    const DeviceBuffer steps = allocate<float>(rows * params.step_floats());
    params.requests = data_of<DeltaRequest>(requests);
    params.request_of_token = data_of<int>(request_of_token);
    params.steps = data_of<float>(steps);
    params.expected = data_of<float>(out_.expected());
    out_.expected().fill(kPoisonByte, stream);

    run_pass(kDrawStates, params, pools_.state_columns() * d.value_dim, stream);
    run_pass(kActivate, params, rows, stream);
    run_pass(kRecur, params, std::ssize(batch_.served) * d.value_heads * d.value_dim, stream);
    if (d.out_norm != delta_rule::kNoNorm) run_pass(kNormalise, params, rows, stream);
    synchronize(stream);
    least_rms_ = static_cast<float>(kLeastShareOfRms * leading_rms(stream));
    if (d.draft_tokens > 0 && workload_.drafts > 0) steps_ = to_host<float>(steps, stream);
  }

  double leading_rms(CUstream stream) {
    std::vector<float> values(std::min<std::size_t>(out_.expected().bytes() / 4, 1 << 20));
    if (values.empty()) return 0;
    out_.expected().download(values.data(), values.size() * 4, stream);
    std::erase_if(values, [](float value) { return std::isnan(value); });
    double squares = 0;
    for (const double value : values) squares += value * value;
    return std::sqrt(squares / std::max<double>(1, static_cast<double>(values.size())));
  }

  [[nodiscard]] std::string name_row(Index token, Index head) const {
    const int index = batch_.request_of_token[token];
    if (index < 0) return fmt::format("padding token {}, head {}", token, head);
    const DeltaRequest& request = batch_.served[index];
    return fmt::format("token {} of {} in slot {}, head {}", token - request.first_token,
                       request.length, request.slot, head);
  }

  Descriptor descriptor_;
  DeltaRuleWorkload workload_;
  Index tokens_;
  DeltaRulePools pools_;
  Kernel fill_;
  std::vector<Kernel> passes_;
  std::uint64_t draws_ = 0;
  DeltaRuleBatch batch_;

  TokenTensor q_, k_, v_, gate_, beta_, out_gate_;
  SmallTensor a_log_, gate_bias_, norm_weight_, conv_weight_;
  UploadedTensor q_starts_, state_slots_, has_state_, draft_lens_, accepted_lens_;

  Output out_;
  TensorView out_view_;
  float least_rms_ = 0;
  std::vector<float> steps_;  // see DeltaParams
  kiln_delta_rule_args args_{};
};

}  // namespace

std::vector<KernelSpec> delta_rule_kernels(const Descriptor& descriptor) {
  std::vector<KernelSpec> kernels = Output::kernels(descriptor.dtype);
  kernels.push_back(kernel_spec("fill", descriptor.dtype));
  for (int pass = kDrawStates; pass <= kCompareStates; ++pass) {
    kernels.push_back(pass_spec(descriptor, static_cast<DeltaPass>(pass)));
  }
  return kernels;
}

std::unique_ptr<Problem> make_delta_rule_problem(const Descriptor& descriptor,
                                                 const DeltaRuleWorkload& workload,
                                                 const KernelLoader& load) {
  return std::make_unique<DeltaRuleProblem>(descriptor, workload, load);
}

}  // namespace kiln::reference
