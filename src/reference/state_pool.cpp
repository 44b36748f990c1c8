#include "reference/state_pool.h"

#include <fmt/format.h>

#include "driver/driver.h"

namespace kiln::reference {

StatePool::StatePool(const Layout& layout, ElementType element, const KernelLoader& load)
    : slot_stride_(layout.strides.front()),
      row_length_(layout.row_length),
      draw_(load(kernel_spec("draw_states", element))),
      compare_(load(kernel_spec("compare_states", element))) {
  const Index values = (layout.shape.front() + 2) * slot_stride_;
  drawn_ = allocate<Byte>(values * (layout.dtype.bits / 8));
  live_ = DeviceBuffer(drawn_.bytes());
  expected_ = allocate<float>(values);
  view_ = TensorView(live_.data(), current_device(), layout.dtype, layout.shape, layout.strides,
                     slot_stride_);
}

std::vector<KernelSpec> StatePool::kernels(ElementType element) {
  return {kernel_spec("draw_states", element), kernel_spec("compare_states", element)};
}

PoolParams StatePool::params_for(const DeviceBuffer& values) const {
  return {.values = values.data(),
          .is_float = get()->dtype.bits == 32,
          .expected = data_of<float>(expected_),
          .slot_stride = slot_stride_,
          .row_length = row_length_};
}

void StatePool::draw(const SequenceBatch& batch, std::uint64_t seed, float deviation,
                     CUstream stream) const {
  std::vector<Byte> blank(slots_with_margins());
  for (const Sequence& sequence : batch.sequences()) blank[sequence.slot + 1] = !sequence.has_state;
  const DeviceBuffer blank_slots = to_device(blank, stream);
  PoolParams params = params_for(drawn_);
  params.threads = slots_with_margins() * slot_stride_;
  params.blank_slots = data_of<Byte>(blank_slots);
  params.seed = seed;
  params.deviation = deviation;
  launch(draw_, params, stream);
  restore(stream);
  synchronize(stream);
}

void StatePool::restore(CUstream stream) const {
  check(driver().cuMemcpyDtoDAsync(live_.address(), drawn_.address(), live_.bytes(), stream),
        "restoring a pool of states");
}

float* StatePool::expected() const { return data_of<float>(expected_) + slot_stride_; }

void StatePool::verify(const SequenceBatch& batch, double tolerance, float least_rms,
                       CUstream stream, Verdict& verdict) const {
  const Index slot_rows = slot_stride_ / row_length_;
  PoolParams params = params_for(live_);
  params.threads = slots_with_margins() * slot_rows;
  const DeviceBuffer row_errors = allocate<float>(params.threads);
  params.least_rms = least_rms;
  params.row_errors = data_of<float>(row_errors);
  launch(compare_, params, stream);
  const std::vector<float> errors = to_host<float>(row_errors, stream);

  std::vector<int> tokens_of_slot(slots_with_margins());
  for (const Sequence& sequence : batch.sequences()) {
    tokens_of_slot[sequence.slot + 1] = sequence.end - sequence.begin;
  }
  Faults faults;
  for (Index row = 0; row < params.threads; ++row) {
    const int tokens = tokens_of_slot[row / slot_rows];
    verdict.worst_row_error = std::max<double>(verdict.worst_row_error, errors[row]);
    if (errors[row] <= (tokens > 0 ? tolerance : 0)) continue;
    faults.add([&] {
      return fmt::format("slot {}, after {} tokens, from offset {}: error {:.3g}",
                         row / slot_rows - 1, tokens, row % slot_rows * row_length_, errors[row]);
    });
  }
  faults.report("rows of the state pool are wrong", verdict);
}

}  // namespace kiln::reference
