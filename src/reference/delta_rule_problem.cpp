#include "reference/delta_rule_problem.h"

#include <fmt/format.h>
#include <kiln/delta_rule.h>

#include <cmath>

#include "driver/driver.h"
#include "reference/delta_rule_inputs.h"

namespace kiln::reference {
namespace {

using delta_rule::Descriptor;

// Relative L2. Chunks round their operands to bf16; token by token, only what is stored is rounded.
constexpr double kChunkTolerance = 2e-2;
constexpr double kRoundingTolerance = 1e-2;
constexpr double kFloatTolerance = 2e-4;

// A row that cancellation makes smaller than this share of the others is judged as if it were not.
constexpr double kLeastShareOfRms = 0.1;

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
        slots_(DeltaRuleBatch::slots_for(workload)),
        fill_(load(kernel_spec("fill", descriptor.dtype))),
        out_(out_layout(descriptor, workload), descriptor.dtype, load) {
    for (int pass = kDrawStates; pass <= kCompareStates; ++pass) {
      passes_.push_back(load(pass_spec(descriptor, static_cast<DeltaPass>(pass))));
    }
    allocate_tokens();
    allocate_parameters();
    allocate_pool();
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
    check(driver().cuMemcpyDtoDAsync(state_.address(), initial_state_.address(), state_.bytes(),
                                     stream),
          "restoring the states");
    conv_state_.mirror.restore(stream);
    drafts_.mirror.restore(stream);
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
    check_states(in_chunks ? kChunkTolerance : stored, stream, verdict);
    if (descriptor_.conv_taps > 0) check_conv_state(stream, verdict);
    if (descriptor_.draft_tokens > 0) check_drafts(exact, stream, verdict);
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
    draw_pools(stream);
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
  double draw_normal() { return normal(hash(++draws_)); }
  double draw_uniform() { return static_cast<double>(hash(++draws_) >> 11) * 0x1p-53; }

  // With a slot's margin at each end.
  [[nodiscard]] Index pool_columns() const {
    return (slots_ + 2) * pool_heads_ * descriptor_.head_dim;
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
    if (d.conv_taps > 0) {
      // Engines keep the channels contiguous, and checkpoints the taps.
      conv_weight_ = {dtype(), {d.conv_channels(), d.conv_taps}, gap};
      conv_state_ = {dtype(),
                     {slots_, d.conv_channels(), d.conv_state_length()},
                     gap,
                     workload_.strided ? std::vector{0, 2, 1} : std::vector{0, 1, 2}};
    }
    if (d.draft_tokens > 0) {
      drafts_ = {kFloat32, {slots_, d.draft_tokens, d.value_heads, d.head_channels()}, gap};
    }
  }

  void allocate_pool() {
    const Descriptor& d = descriptor_;
    pool_heads_ = d.value_heads + (workload_.strided ? 1 : 0);
    const Index elements = pool_columns() * d.value_dim;
    state_ = allocate<Byte>(elements * (d.float_state ? 4 : 2));
    initial_state_ = DeviceBuffer(state_.bytes());
    expected_state_ = allocate<float>(elements);
    state_reports_ = allocate<RowReport>(pool_columns());
    const Index head_stride = Index{d.value_dim} * d.head_dim;
    state_view_ = TensorView(state_.data(), current_device(), d.float_state ? kFloat32 : dtype(),
                             {slots_, d.value_heads, d.value_dim, d.head_dim},
                             {pool_heads_ * head_stride, head_stride, d.head_dim, 1},
                             pool_heads_ * head_stride);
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
             .state = state_view_.get(),
             .q_starts = q_starts_.get(),
             .state_slots = state_slots_.get(),
             .has_state = has_state_.get(),
             .scale = workload_.scale,
             .max_q_len = workload_.max_q_len < 0 ? longest() : workload_.max_q_len,
             .conv_weight = conv_weight_.get(),
             .conv_state = conv_state_.get(),
             .out_gate = out_gate_.get(),
             .norm_weight = norm_weight_.get(),
             .draft_lens = draft_lens_.get(),
             .accepted_lens = accepted_lens_.get(),
             .drafts = drafts_.get()};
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
    a_log_.draw([&](Index) { return gate.largest_a_log * draw_uniform(); }, stream);
    gate_bias_.draw([&](Index) { return gate.bias + gate.bias_deviation * draw_normal(); }, stream);
    norm_weight_.draw([&](Index) { return 1 + draw_normal() / 4; }, stream);
    conv_weight_.draw([&](Index) { return draw_normal() / 2; }, stream);
  }

  // All that no request may read holds NaN.
  void draw_pools(CUstream stream) {
    const Descriptor& d = descriptor_;
    std::vector<int> with_state(slots_ + 2);
    std::vector<int> accepted(slots_, -d.conv_taps);
    for (const DeltaRequest& request : batch_.served) {
      if (!request.has_state) continue;
      with_state[request.slot + 1] = 1;
      accepted[request.slot] = request.accepted;
    }
    slots_with_state_ = to_device(with_state, stream);
    conv_state_.draw(
        [&](Index i) {
          const Index slot = i / d.conv_state_length() / d.conv_channels();
          const bool is_read = i % d.conv_state_length() < accepted[slot] + d.conv_taps - 1;
          return is_read ? draw_normal() : std::nan("");
        },
        stream);
    drafts_.draw(
        [&](Index i) {
          const Index draft = i / d.head_channels() / d.value_heads;
          if (draft % d.draft_tokens >= accepted[draft / d.draft_tokens]) return std::nan("");
          const Index part = i % d.head_channels() / d.head_dim;
          return part == 0 ? draw_uniform() : draw_normal() / (part == 1 ? 10 : 1);
        },
        stream);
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
            .conv_state = conv_state_.floats(),
            .norm_weight = norm_weight_.floats(),
            .drafts = drafts_.floats(),
            .pool = {.heads = pool_heads_,
                     .is_float = d.float_state,
                     .slots_with_state = data_of<int>(slots_with_state_),
                     .initial = initial_state_.data(),
                     .got = state_.data(),
                     .expected = data_of<float>(expected_state_),
                     .reports = data_of<RowReport>(state_reports_),
                     .seed = draws_}};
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

    run_pass(kDrawStates, params, pool_columns() * d.value_dim, stream);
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

  void check_states(double tolerance, CUstream stream, Verdict& verdict) const {
    run_pass(kCompareStates, reference_params(), pool_columns(), stream);
    const std::vector<RowReport> reports = to_host<RowReport>(state_reports_, stream);
    Faults faults;
    for (Index i = 0; i < std::ssize(reports); ++i) {
      const RowReport& report = reports[i];
      verdict.worst_row_error = std::max<double>(verdict.worst_row_error, report.error);
      if (report.error <= tolerance) continue;
      faults.add([&] {
        const Index matrix = i / descriptor_.head_dim;
        return fmt::format(
            "slot {}, head {}, key channel {}: error {:.3g}; row {} is {:.5g}, "
            "expected {:.5g}",
            matrix / pool_heads_ - 1, matrix % pool_heads_, i % descriptor_.head_dim, report.error,
            report.worst_column, report.got, report.expected);
      });
    }
    faults.report(fmt::format("columns of state are off by more than {:.2g}", tolerance), verdict);
  }

  void check_conv_state(CUstream stream, Verdict& verdict) {
    MirroredTensor& pool = conv_state_.mirror;
    pool.download(stream);
    Faults faults;
    Index first_channel = 0;
    for (const TokenTensor* tensor : {&q_, &k_, &v_}) {
      const std::vector<Bits> bits = tensor->download(stream);
      const Strided layout = tensor->input().layout;
      for (const DeltaRequest& request : batch_.served) {
        if (request.is_idle()) continue;
        for (Index c = 0; c < layout.groups * layout.width; ++c) {
          const auto input = [&](int position) -> double {
            const Bits value =
                bits[layout.offset(request.first_token + position, c / layout.width) +
                     c % layout.width];
            return descriptor_.dtype == ElementType::kBf16 ? widen<true>(value)
                                                           : widen<false>(value);
          };
          check_window(request, first_channel + c, input, faults);
        }
      }
      first_channel += layout.groups * layout.width;
    }
    faults.report("entries of conv_state are wrong", verdict);
    pool.check_rest_unchanged("conv_state", verdict);
  }

  template <typename Input>
  void check_window(const DeltaRequest& request, Index channel, const Input& input,
                    Faults& faults) {
    MirroredTensor& pool = conv_state_.mirror;
    const int history = descriptor_.conv_taps - 1;
    for (int i = 0; i < history + request.drafts; ++i) {
      const int position = request.length - request.drafts - history + i;
      double expected = 0;
      if (position >= 0) {
        expected = input(position);
      } else if (request.has_state) {
        expected =
            pool.input(pool.offset({request.slot, channel, request.accepted + history + position}));
      }
      const double got = pool.take(pool.offset({request.slot, channel, i}));
      if (got == expected) continue;
      faults.add([&] {
        return fmt::format("slot {}, channel {}, entry {} is {}, expected {}", request.slot,
                           channel, i, got, expected);
      });
    }
  }

  void check_drafts(double tolerance, CUstream stream, Verdict& verdict) {
    const Descriptor& d = descriptor_;
    MirroredTensor& pool = drafts_.mirror;
    pool.download(stream);
    const Index step_floats = reference_params().step_floats();
    Faults faults;
    for (const DeltaRequest& request : batch_.served) {
      const Index first_token = request.first_token + request.length - request.drafts;
      for (Index row = 0; row < Index{request.drafts} * d.value_heads; ++row) {
        const float* expected = &steps_[(first_token * d.value_heads + row) * step_floats];
        const Index first = pool.offset({request.slot, row / d.value_heads, row % d.value_heads});
        for (int i = 0; i < d.head_channels(); ++i) {
          const double got = pool.take(first + i);
          if (std::abs(got - expected[i]) <= tolerance * (0.1 + std::abs(expected[i]))) continue;
          faults.add([&] {
            return fmt::format("slot {}, draft {}, head {}: element {} is {:.5g}, expected {:.5g}",
                               request.slot, row / d.value_heads, row % d.value_heads, i, got,
                               expected[i]);
          });
        }
      }
    }
    faults.report("elements of drafts are wrong", verdict);
    pool.check_rest_unchanged("drafts", verdict);
  }

  Descriptor descriptor_;
  DeltaRuleWorkload workload_;
  Index tokens_;
  Index slots_;
  Kernel fill_;
  std::vector<Kernel> passes_;
  std::uint64_t draws_ = 0;
  DeltaRuleBatch batch_;

  TokenTensor q_, k_, v_, gate_, beta_, out_gate_;
  SmallTensor a_log_, gate_bias_, norm_weight_, conv_weight_, conv_state_, drafts_;
  UploadedTensor q_starts_, state_slots_, has_state_, draft_lens_, accepted_lens_;

  Index pool_heads_ = 0;
  DeviceBuffer state_, initial_state_, expected_state_, state_reports_, slots_with_state_;
  TensorView state_view_;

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
