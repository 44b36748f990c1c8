#pragma once

#include "reference/output.h"

namespace kiln::reference {

// As Output, for float32 rows, which the host judges.
class FloatOutput {
 public:
  // `gap` poisoned elements follow each row.
  FloatOutput(Index rows, Index width, Index gap);

  [[nodiscard]] const Strided& layout() const { return layout_; }
  [[nodiscard]] const DeviceBuffer& buffer() const { return buffer_; }
  [[nodiscard]] const DeviceBuffer& expected() const { return expected_; }

  // `tolerance` bounds each row's relative L2 error.
  void verify(const char* name, double tolerance, CUstream stream, Verdict& verdict) const;

 private:
  Strided layout_;
  DeviceBuffer buffer_;
  DeviceBuffer expected_;
};

}  // namespace kiln::reference
