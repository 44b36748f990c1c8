// Python objects as DLTensors, for the length of one call.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <forward_list>
#include <memory>
#include <string_view>
#include <vector>

namespace kiln::python {

enum class Access : std::uint8_t { kRead, kWrite };

// Owns what the views point to.
class Tensors {
 public:
  // The table of C functions by which a framework such as PyTorch skips __dlpack__, or null.
  const DLPackExchangeAPI* exchange_of(nanobind::handle object);

  // The GPU that holds `object`.
  std::int32_t device_of(nanobind::handle object, std::string_view name);

  // Where later views are used. A framework without an exchange table orders its work before it.
  void set_stream(void* stream) { stream_ = stream; }

  // An int or a float becomes a 32-bit scalar on the CPU. `name` is for errors.
  const DLTensor* view(nanobind::handle object, std::string_view name,
                       Access access = Access::kRead);

  // From the framework's allocator, which may reuse it once its current stream has passed this
  // call.
  const DLTensor* allocate(const DLPackExchangeAPI& exchange, std::int32_t device,
                           std::size_t bytes);

 private:
  struct View {
    DLTensor tensor{nullptr, {kDLCPU, 0}, 0, {}, nullptr, nullptr, 0};
    union {
      float real;
      std::int32_t integer;
    } scalar{};
  };
  struct Release {
    void operator()(DLManagedTensorVersioned* tensor) const { tensor->deleter(tensor); }
  };

  View& new_view();
  const DLTensor* view_scalar(nanobind::handle number, std::string_view name);
  const DLTensor* view_capsule(nanobind::handle object, std::string_view name, Access access);
  const DLTensor* own(DLManagedTensorVersioned* tensor);

  void* stream_ = nullptr;
  // A call's tensors are mostly of one type.
  nanobind::object last_type_;
  const DLPackExchangeAPI* last_exchange_ = nullptr;
  std::array<View, 16> first_views_;  // so that most calls allocate none
  std::size_t first_views_used_ = 0;
  std::forward_list<View> further_views_;
  std::vector<nanobind::object> capsules_;
  std::vector<std::unique_ptr<DLManagedTensorVersioned, Release>> owned_;
};

// Equal for tuples whose tensors differ only in data, strides and first extents. Any may be None.
nanobind::bytes signature(const nanobind::tuple& tensors);

}  // namespace kiln::python
