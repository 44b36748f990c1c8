#pragma once

#include <random>

#include "reference/host_tensor.h"
#include "reference/mla_workload.h"

namespace kiln::reference {

// The `positions` and `cos_sin` of an MLA run. Null till the first draw.
class MlaAngles {
 public:
  // Returns each token's row of the table, as floats.
  std::vector<float> draw(ElementType dtype, const MlaWorkload& workload, std::mt19937_64& random,
                          CUstream stream);

  [[nodiscard]] const DLTensor* positions() const { return positions_.get(); }
  [[nodiscard]] const DLTensor* cos_sin() const { return cos_sin_.get(); }

 private:
  template <typename T>
  void upload_table(const std::vector<T>& entries, DLDataType dtype, CUstream stream);

  UploadedTensor positions_;
  DeviceBuffer table_;
  TensorView cos_sin_;
};

}  // namespace kiln::reference
