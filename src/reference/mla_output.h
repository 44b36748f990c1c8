#pragma once

#include <optional>

#include "reference/mla_workload.h"
#include "reference/output.h"
#include "reference/tensor_view.h"

namespace kiln::reference {

// An MLA run's `out`: 16-bit values, or FP8 ones and their scales.
class MlaOutput {
 public:
  MlaOutput(const mla::Descriptor& descriptor, const MlaWorkload& workload,
            const KernelLoader& load);

  static std::vector<KernelSpec> kernels(const mla::Descriptor& descriptor);

  [[nodiscard]] const DLTensor* values() const { return values_view_.get(); }
  [[nodiscard]] const DLTensor* scales() const { return scales_view_.get(); }

  // Compact, for the reference to write.
  float* expected() { return data_of<float>(wide_.expected()); }

  void poison(CUstream stream) const;
  [[nodiscard]] Verdict verify(const Output::Rules& rules, CUstream stream);

 private:
  // Their elements are pairs of bytes, and only their margins are judged directly.
  struct Cast {
    Output values;
    Output scales;
    Kernel uncast;
  };

  Output wide_;  // what the kernels write, or else what the cast stands for
  std::optional<Cast> cast_;
  TensorView values_view_;
  TensorView scales_view_;
};

}  // namespace kiln::reference
