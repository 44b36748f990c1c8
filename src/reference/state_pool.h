#pragma once

#include "reference/state_batch.h"

namespace kiln::reference {

// A pool of random states between two slots of margin, and the floats that a run should leave.
class StatePool {
 public:
  struct Layout {
    DLDataType dtype;
    std::vector<std::int64_t> shape;    // slots first
    std::vector<std::int64_t> strides;  // the first is a multiple of row_length
    Index row_length = 0;               // neighbouring values that are judged together
  };

  StatePool(const Layout& layout, ElementType element, const KernelLoader& load);

  static std::vector<KernelSpec> kernels(ElementType element);

  [[nodiscard]] const DLTensor* get() const { return view_.get(); }

  // The slots of sequences without a state get NaN.
  void draw(const SequenceBatch& batch, std::uint64_t seed, float deviation, CUstream stream) const;
  void restore(CUstream stream) const;

  // At the tensor's offsets. They start as what was drawn, and the reference updates them.
  [[nodiscard]] float* expected() const;

  // The slots of sequences with tokens may be off by the tolerance, and all else by nothing.
  void verify(const SequenceBatch& batch, double tolerance, float least_rms, CUstream stream,
              Verdict& verdict) const;

 private:
  [[nodiscard]] Index slots_with_margins() const { return get()->shape[0] + 2; }
  [[nodiscard]] PoolParams params_for(const DeviceBuffer& values) const;

  Index slot_stride_;
  Index row_length_;
  Kernel draw_;
  Kernel compare_;
  DeviceBuffer drawn_;
  DeviceBuffer live_;
  DeviceBuffer expected_;
  TensorView view_;
};

}  // namespace kiln::reference
