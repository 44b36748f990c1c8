#include "tensors.h"

#include <string>

#include "errors.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace kiln::python {
namespace {

[[noreturn]] void refuse(std::string_view name, const std::string& reason) {
  raise(KILN_INVALID_ARGUMENT, std::string(name) + reason);
}

nb::object export_capsule(nb::handle object, void* stream) {
  // The protocol spells the default stream 1, and wants none named for the CPU.
  const bool on_gpu = nb::cast<int>(object.attr("__dlpack_device__")()[0]) == kDLCUDA;
  const nb::object consumer =
      on_gpu ? nb::cast(stream != nullptr ? reinterpret_cast<std::uintptr_t>(stream) : 1)
             : nb::none();
  const nb::object dlpack = object.attr("__dlpack__");
  try {
    return dlpack("stream"_a = consumer,
                  "max_version"_a = nb::make_tuple(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    return dlpack("stream"_a = consumer);  // a producer from before DLPack 1.0
  }
}

const DLPackExchangeAPI* find_exchange(nb::handle type) {
  static const nb::handle attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const nb::object capsule = nb::getattr(type, attribute, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  return reinterpret_cast<const DLPackExchangeAPI*>(header);
}

}  // namespace

const DLPackExchangeAPI* Tensors::exchange_of(nb::handle object) {
  if (!object.type().is(last_type_)) {
    last_type_ = nb::borrow(object.type());
    last_exchange_ = find_exchange(last_type_);
  }
  return last_exchange_;
}

const DLTensor* Tensors::view(nb::handle object, std::string_view name, Access access) {
  if (PyFloat_CheckExact(object.ptr()) || PyLong_CheckExact(object.ptr())) {
    return view_scalar(object, name);
  }
  const DLPackExchangeAPI* exchange = exchange_of(object);
  if (exchange == nullptr) return view_capsule(object, name, access);
  if (exchange->dltensor_from_py_object_no_sync == nullptr) {
    DLManagedTensorVersioned* managed = nullptr;
    if (exchange->managed_tensor_from_py_object_no_sync(object.ptr(), &managed) != 0) {
      throw nb::python_error();
    }
    return own(managed);
  }
  DLTensor& tensor = new_view().tensor;
  if (exchange->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0) {
    throw nb::python_error();
  }
  return &tensor;
}

Tensors::View& Tensors::new_view() {
  if (first_views_used_ == first_views_.size()) return further_views_.emplace_front();
  return first_views_.at(first_views_used_++);
}

const DLTensor* Tensors::view_scalar(nb::handle number, std::string_view name) {
  View& view = new_view();
  view.tensor.data = &view.scalar;
  view.tensor.device = {kDLCPU, 0};
  if (PyFloat_CheckExact(number.ptr())) {
    view.tensor.dtype = {kDLFloat, 32, 1};
    view.scalar.real = static_cast<float>(nb::cast<double>(number));
  } else {
    view.tensor.dtype = {kDLInt, 32, 1};
    if (!nb::try_cast(number, view.scalar.integer)) refuse(name, " does not fit an int32");
  }
  return &view.tensor;
}

// The capsule is not consumed, so it frees its tensor when the call ends.
const DLTensor* Tensors::view_capsule(nb::handle object, std::string_view name, Access access) {
  if (!nb::hasattr(object, "__dlpack__")) {
    throw nb::type_error((std::string(name) + " is a " + nb::inst_name(object).c_str() +
                          "; pass a tensor that has __dlpack__")
                             .c_str());
  }
  PyObject* capsule = capsules_.emplace_back(export_capsule(object, stream_)).ptr();
  if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    return &static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"))->dl_tensor;
  }
  const auto* managed =
      static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
  if (managed == nullptr) throw nb::python_error();
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    refuse(name, " came as DLPack " + std::to_string(managed->version.major) + "; upgrade Kiln");
  }
  constexpr std::uint64_t kUnwritable =
      DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
  if (access == Access::kWrite && (managed->flags & kUnwritable) != 0) {
    refuse(name, " is read-only; pass a tensor that Kiln may write");
  }
  return &managed->dl_tensor;
}

const DLTensor* Tensors::allocate(const DLPackExchangeAPI& exchange, std::int32_t device,
                                  std::size_t bytes) {
  auto extent = static_cast<std::int64_t>(bytes);
  DLTensor prototype{nullptr, {kDLCUDA, device}, 1, {kDLUInt, 8, 1}, &extent, nullptr, 0};
  DLManagedTensorVersioned* managed = nullptr;
  std::string failure;
  const auto note = [](void* text, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(text) = message;
  };
  if (exchange.managed_tensor_allocator(&prototype, &managed, &failure, note) != 0) {
    raise(KILN_OUT_OF_MEMORY,
          "cannot allocate a workspace of " + std::to_string(bytes) + " bytes: " + failure);
  }
  return own(managed);
}

const DLTensor* Tensors::own(DLManagedTensorVersioned* tensor) {
  return &owned_.emplace_back(tensor)->dl_tensor;
}

std::int32_t Tensors::device_of(nb::handle object, std::string_view name) {
  if (object.is_none()) refuse(name, " is missing; pass it as a keyword");
  const DLDevice device = view(object, name)->device;
  if (device.device_type != kDLCUDA) refuse(name, " is not on a GPU; move it to a CUDA device");
  return device.device_id;
}

nb::bytes signature(const nb::tuple& tensors) {
  constexpr std::size_t kUsualBytesEach = 32;
  std::string bytes;
  bytes.reserve(kUsualBytesEach * tensors.size());
  const auto add = [&](auto value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  };
  Tensors views;
  for (const nb::handle object : tensors) {
    add(object.is_none());
    if (object.is_none()) continue;
    const DLTensor& tensor = *views.view(object, "an argument");
    add(tensor.device);
    add(tensor.dtype);
    add(tensor.ndim);
    // A run refuses an extent that does not fit.
    for (int axis = 1; axis < tensor.ndim; ++axis)
      add(static_cast<std::int32_t>(tensor.shape[axis]));
  }
  return nb::bytes(bytes.data(), bytes.size());
}

}  // namespace kiln::python
