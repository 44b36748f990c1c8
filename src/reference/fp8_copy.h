#pragma once

#include "reference/mirrored_tensor.h"

namespace kiln::reference {

// The E4M3 copy that a run makes of one of its outputs, with a scale for each 128 columns. It is
// judged against that output as the run wrote it, so every rounding must be the right one.
class Fp8Copy {
 public:
  // `source` is [tokens, width]. `strided` leaves gaps, and makes the scales column-major.
  Fp8Copy(const DLTensor& source, bool power_of_two, bool strided);

  [[nodiscard]] const DLTensor* values() const { return values_.get(); }
  [[nodiscard]] const DLTensor* scales() const { return scales_.get(); }

  void poison(CUstream stream) const;
  void verify(CUstream stream, Verdict& verdict);

 private:
  [[nodiscard]] std::vector<Bits> download_source(CUstream stream) const;

  const DLTensor& source_;
  bool power_of_two_;
  MirroredTensor values_, scales_;
};

}  // namespace kiln::reference
