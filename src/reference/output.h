#pragma once

#include <functional>
#include <string>
#include <vector>

#include "reference/device.h"

namespace kiln::reference {

// Counts faults of one kind, and keeps the words for the first few.
class Faults {
 public:
  void add(const std::function<std::string()>& describe);

  // Fails the verdict if there were any. `what` follows their count, as in "of 8 rows are wrong".
  void report(const std::string& what, Verdict& verdict) const;

 private:
  Index count_ = 0;
  std::string examples_;
};

void reject(Verdict& verdict, const std::string& reason);

// An output tensor between poisoned margins, and the values that it should hold.
class Output {
 public:
  // The layout's `first` is ignored: the margin decides it.
  Output(const Strided& layout, ElementType element, const KernelLoader& load);

  static std::vector<KernelSpec> kernels(ElementType element);

  [[nodiscard]] const Strided& layout() const { return layout_; }
  [[nodiscard]] const DeviceBuffer& buffer() const { return buffer_; }

  // Compact floats, for the reference to write. Allocated on first use.
  const DeviceBuffer& expected();

  struct Rules {
    Index compared_rows = 0;
    Index writable_rows = 0;  // all beyond these must keep their poison
    double tolerance = 0;     // relative L2
    std::function<std::string(Index row, Index group)> name_row;
    float least_rms = 0;  // for both, see CompareParams
    const float* term_sizes = nullptr;
  };

  [[nodiscard]] Verdict verify(const Rules& rules, CUstream stream);

 private:
  void check_rows(const Rules& rules, CUstream stream, Verdict& verdict);
  void check_poison(Index writable_rows, CUstream stream, Verdict& verdict) const;

  Strided layout_;
  Kernel compare_;
  Kernel find_stray_;
  DeviceBuffer buffer_;
  DeviceBuffer expected_;
  DeviceBuffer reports_;
  DeviceBuffer stray_;
};

}  // namespace kiln::reference
