#include "reference/delta_rule_pools.h"

#include <fmt/format.h>

#include <cmath>

#include "driver/driver.h"

namespace kiln::reference {

using delta_rule::Descriptor;

DeltaRulePools::DeltaRulePools(const Descriptor& descriptor, const DeltaRuleWorkload& workload)
    : descriptor_(descriptor),
      slots_(DeltaRuleBatch::slots_for(workload)),
      heads_(descriptor.value_heads + (workload.strided ? 1 : 0)) {
  const Descriptor& d = descriptor_;
  const DLDataType dtype = dtype_of(d.dtype);
  const Index elements = state_columns() * d.value_dim;
  state_ = allocate<Byte>(elements * (d.float_state ? 4 : 2));
  initial_state_ = DeviceBuffer(state_.bytes());
  expected_state_ = allocate<float>(elements);
  state_reports_ = allocate<RowReport>(state_columns());
  const Index head_stride = Index{d.value_dim} * d.head_dim;
  state_view_ =
      TensorView(state_.data(), current_device(), d.float_state ? kFloat32 : dtype,
                 {slots_, d.value_heads, d.value_dim, d.head_dim},
                 {heads_ * head_stride, head_stride, d.head_dim, 1}, heads_ * head_stride);

  const Index gap = workload.strided ? 4 : 0;
  if (d.conv_taps > 0) {
    // Some engines keep the channels contiguous.
    conv_state = {dtype,
                  {slots_, d.conv_channels(), d.conv_state_length()},
                  gap,
                  workload.strided ? std::vector{0, 2, 1} : std::vector{0, 1, 2}};
  }
  if (d.draft_tokens > 0) {
    drafts = {kFloat32, {slots_, d.draft_tokens, d.value_heads, d.head_channels()}, gap};
  }
}

void DeltaRulePools::draw(const DeltaRuleBatch& batch, std::uint64_t seed, CUstream stream) {
  seed_ = seed;
  std::uint64_t draws = hash(~seed);
  const Descriptor& d = descriptor_;
  std::vector<int> with_state(slots_ + 2);
  std::vector<int> accepted(slots_, -d.conv_taps);
  for (const DeltaRequest& request : batch.served) {
    if (!request.has_state) continue;
    with_state[request.slot + 1] = 1;
    accepted[request.slot] = request.accepted;
  }
  slots_with_state_ = to_device(with_state, stream);
  conv_state.draw(
      [&](Index i) {
        const Index slot = i / d.conv_state_length() / d.conv_channels();
        const bool is_read = i % d.conv_state_length() < accepted[slot] + d.conv_taps - 1;
        return is_read ? normal(hash(++draws)) : std::nan("");
      },
      stream);
  drafts.draw(
      [&](Index i) {
        const Index draft = i / d.head_channels() / d.value_heads;
        if (draft % d.draft_tokens >= accepted[draft / d.draft_tokens]) return std::nan("");
        const Index part = i % d.head_channels() / d.head_dim;
        return part == 0 ? uniform(hash(++draws)) : normal(hash(++draws)) / (part == 1 ? 10 : 1);
      },
      stream);
}

void DeltaRulePools::restore(CUstream stream) const {
  check(driver().cuMemcpyDtoDAsync(state_.address(), initial_state_.address(), state_.bytes(),
                                   stream),
        "restoring the states");
  conv_state.mirror.restore(stream);
  drafts.mirror.restore(stream);
}

DeltaPool DeltaRulePools::state_params() const {
  return {.heads = heads_,
          .is_float = descriptor_.float_state,
          .slots_with_state = data_of<int>(slots_with_state_),
          .initial = initial_state_.data(),
          .got = state_.data(),
          .expected = data_of<float>(expected_state_),
          .reports = data_of<RowReport>(state_reports_),
          .seed = seed_};
}

void DeltaRulePools::check_states(double tolerance, CUstream stream, Verdict& verdict) const {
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
          matrix / heads_ - 1, matrix % heads_, i % descriptor_.head_dim, report.error,
          report.worst_column, report.got, report.expected);
    });
  }
  faults.report(fmt::format("columns of state are off by more than {:.2g}", tolerance), verdict);
}

void DeltaRulePools::check_conv_state(const DeltaRuleBatch& batch,
                                      const std::array<const TokenTensor*, 3>& qkv, CUstream stream,
                                      Verdict& verdict) {
  MirroredTensor& pool = conv_state.mirror;
  pool.download(stream);
  Faults faults;
  Index first_channel = 0;
  for (const TokenTensor* tensor : qkv) {
    const std::vector<Bits> bits = tensor->download(stream);
    const Strided layout = tensor->input().layout;
    for (const DeltaRequest& request : batch.served) {
      if (request.is_idle()) continue;
      for (Index c = 0; c < layout.groups * layout.width; ++c) {
        const auto input = [&](int position) -> double {
          const Bits value = bits[layout.offset(request.first_token + position, c / layout.width) +
                                  c % layout.width];
          return descriptor_.dtype == ElementType::kBf16 ? widen<true>(value) : widen<false>(value);
        };
        check_window(request, first_channel + c, input, faults);
      }
    }
    first_channel += layout.groups * layout.width;
  }
  faults.report("entries of conv_state are wrong", verdict);
  pool.check_rest_unchanged("conv_state", verdict);
}

void DeltaRulePools::check_window(const DeltaRequest& request, Index channel,
                                  const std::function<double(int position)>& input,
                                  Faults& faults) {
  MirroredTensor& pool = conv_state.mirror;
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
      return fmt::format("slot {}, channel {}, entry {} is {}, expected {}", request.slot, channel,
                         i, got, expected);
    });
  }
}

void DeltaRulePools::check_drafts(const DeltaRuleBatch& batch, std::span<const float> steps,
                                  double tolerance, CUstream stream, Verdict& verdict) {
  const Descriptor& d = descriptor_;
  MirroredTensor& pool = drafts.mirror;
  pool.download(stream);
  const Index step_floats =
      DeltaParams{.head_dim = d.head_dim, .value_dim = d.value_dim}.step_floats();
  Faults faults;
  for (const DeltaRequest& request : batch.served) {
    const Index first_token = request.first_token + request.length - request.drafts;
    for (Index row = 0; row < Index{request.drafts} * d.value_heads; ++row) {
      const float* expected = &steps[(first_token * d.value_heads + row) * step_floats];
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

}  // namespace kiln::reference
