// Keyword arguments as the C API's structs.
#pragma once

#include <kiln/attention.h>
#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <string_view>
#include <vector>

#include "families.h"
#include "tensors.h"

namespace kiln::python {

// One family's struct, and what it points to.
class Arguments {
 public:
  Arguments(const Family& family, Tensors& tensors);

  // None leaves the field at its default.
  void set(std::string_view name, nanobind::handle value);

  // Of the batch. No tokens means that it needs no workspace, or that Kiln will refuse it.
  [[nodiscard]] kiln_limits limits() const;

  [[nodiscard]] const void* get() const { return struct_.data(); }

 private:
  template <typename T>
  T& at(std::size_t offset) {
    return *reinterpret_cast<T*>(struct_.data() + offset);
  }
  void set_parts(const Field& field, nanobind::handle value);
  void set_inputs(nanobind::handle value);

  const Family& family_;
  Tensors& tensors_;
  alignas(std::max_align_t) std::array<char, kMaxStructBytes> struct_{};
  const DLTensor* first_ = nullptr;
  const DLTensor* q_starts_ = nullptr;
  std::vector<std::vector<const DLTensor*>> part_lists_;
  std::vector<kiln_input> inputs_;
  std::vector<nanobind::object> snapshots_;  // of containers, so that their items outlive the call
};

}  // namespace kiln::python
