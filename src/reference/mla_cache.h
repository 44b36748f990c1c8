#pragma once

#include <random>

#include "reference/device.h"
#include "reference/mla_batch.h"
#include "reference/tensor_view.h"

namespace kiln::reference {

constexpr DLDataType kMlaExponentType{kDLFloat8_e8m0fnu, 8, 1};

// One MLA cache on the GPU, and the views of it that a run takes.
class MlaCacheTensors {
 public:
  MlaCacheTensors(const mla::Descriptor& descriptor, const MlaWorkload& workload,
                  const MlaPages& pages, const KernelLoader& load);

  static std::vector<KernelSpec> kernels(const mla::Descriptor& descriptor);

  // Draws the keys of these slots, at these positions in their requests, and leaves the rest NaN.
  void fill(const std::vector<int>& slots, const std::vector<int>& positions,
            std::mt19937_64& random, CUstream stream) const;

  [[nodiscard]] const MlaCache& cache() const { return cache_; }
  [[nodiscard]] const DLTensor* latent() const { return latent_.get(); }
  [[nodiscard]] const DLTensor* rope() const { return rope_.get(); }
  [[nodiscard]] const DLTensor* group_scales() const { return group_scales_.get(); }

 private:
  mla::Descriptor descriptor_;
  bool exact_;
  bool negative_;
  bool stretched_;  // FP8 values use their range
  std::vector<Kernel> kernels_;
  DeviceBuffer buffer_;
  MlaCache cache_;
  TensorView latent_, rope_, group_scales_;
};

}  // namespace kiln::reference
