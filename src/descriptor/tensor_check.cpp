#include "descriptor/tensor_check.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <string>
#include <vector>

#include "descriptor/tensor.h"
#include "support/error.h"

namespace kiln {
namespace {

constexpr std::int64_t kVectorBytes = 16;
constexpr std::int64_t kMaxStrideBytes = std::int64_t{1} << 40;  // exclusive; TMA's limit

std::string describe(DLDataType dtype) {
  const std::string lanes = dtype.lanes == 1 ? "" : fmt::format("x{}", dtype.lanes);
  switch (dtype.code) {
    case kDLInt:
      return fmt::format("int{}{}", dtype.bits, lanes);
    case kDLUInt:
      return fmt::format("uint{}{}", dtype.bits, lanes);
    case kDLFloat:
      return fmt::format("float{}{}", dtype.bits, lanes);
    case kDLBfloat:
      return fmt::format("bfloat{}{}", dtype.bits, lanes);
    case kDLBool:
      return "bool" + lanes;
    case kDLFloat8_e4m3fn:
      return "float8_e4m3fn" + lanes;
    case kDLFloat8_e5m2:
      return "float8_e5m2" + lanes;
    case kDLFloat8_e8m0fnu:
      return "float8_e8m0fnu" + lanes;
    default:
      return fmt::format("DLPack code {} of {}{} bits", dtype.code, dtype.bits, lanes);
  }
}

std::string describe_dtypes(const TensorRule& rule) {
  std::vector<std::string> names;
  for (const DLDataType dtype : rule.dtypes) names.push_back(describe(dtype));
  return fmt::to_string(fmt::join(names, " or "));
}

std::string describe_axes(const TensorRule& rule) {
  std::vector<std::string> names;
  for (const Axis& axis : rule.axes) {
    names.push_back(axis.extent == Axis::kAny ? axis.name
                                              : fmt::format("{} = {}", axis.name, axis.extent));
  }
  return fmt::format("[{}]", fmt::join(names, ", "));
}

std::span<const std::int64_t> shape_of(const DLTensor& tensor) {
  return {tensor.shape, static_cast<std::size_t>(tensor.ndim)};
}

const char* axis_name(const TensorRule& rule, int axis) { return std::data(rule.axes)[axis].name; }

void check_device(const DLTensor& tensor, int device, const TensorRule& rule) {
  if (tensor.device.device_type != kDLCUDA) {
    fail(KILN_INVALID_ARGUMENT, "{} is on DLPack device type {}; move it to CUDA device {}",
         rule.name, static_cast<int>(tensor.device.device_type), device);
  }
  if (tensor.device.device_id != device) {
    fail(KILN_INVALID_ARGUMENT,
         "{} is on CUDA device {} and the operation on device {}; create an operation for each GPU",
         rule.name, tensor.device.device_id, device);
  }
}

void check_dtype(const DLTensor& tensor, const TensorRule& rule) {
  const auto matches = [&](DLDataType dtype) {
    return dtype.code == tensor.dtype.code && dtype.bits == tensor.dtype.bits &&
           dtype.lanes == tensor.dtype.lanes;
  };
  if (std::ranges::any_of(rule.dtypes, matches)) return;
  // Engines hold FP8 caches as bytes, which do not say which FP8 they are.
  const bool bytes_for_fp8 =
      tensor.dtype.code == kDLUInt && tensor.dtype.bits == 8 && rule.dtypes.begin()->bits == 8;
  fail(KILN_INVALID_ARGUMENT, "{} has dtype {}; {} {}", rule.name, describe(tensor.dtype),
       bytes_for_fp8 ? "view its bytes as" : "pass", describe_dtypes(rule));
}

void check_shape(const DLTensor& tensor, const TensorRule& rule) {
  if (tensor.ndim != std::ssize(rule.axes)) {
    fail(KILN_INVALID_ARGUMENT, "{} has rank {}; pass the shape {}", rule.name, tensor.ndim,
         describe_axes(rule));
  }
  if (tensor.shape == nullptr && tensor.ndim > 0) {
    fail(KILN_INVALID_ARGUMENT, "{} has a NULL shape; pass {}", rule.name, describe_axes(rule));
  }
  const std::int64_t* extent = tensor.shape;
  for (const Axis& axis : rule.axes) {
    if (axis.extent != Axis::kAny && *extent != axis.extent) {
      fail(KILN_INVALID_ARGUMENT, "{} has shape {}; pass {}", rule.name, shape_of(tensor),
           describe_axes(rule));
    }
    if (*extent < 0 || *extent > kMaxExtent) {
      fail(KILN_INVALID_ARGUMENT, "{} has shape {}; keep {} from 0 to {}", rule.name,
           shape_of(tensor), axis.name, kMaxExtent);
    }
    ++extent;
  }
}

void check_address(const DLTensor& tensor, const TensorRule& rule) {
  if (tensor.data == nullptr) {
    fail(KILN_INVALID_ARGUMENT, "{} has NULL data and shape {}; point it at device memory",
         rule.name, shape_of(tensor));
  }
  const std::uint64_t address = reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset;
  const std::uint64_t alignment =
      rule.layout == Layout::kVectorRows ? kVectorBytes : tensor.dtype.bits / 8;
  if ((address & (alignment - 1)) != 0) {
    fail(KILN_INVALID_ARGUMENT, "{} starts at address {:#x}; align it to {} bytes", rule.name,
         address, alignment);
  }
}

void check_strides(const DLTensor& tensor, const TensorRule& rule) {
  const std::int64_t element_bytes = tensor.dtype.bits / 8;
  const std::int64_t limit = kMaxStrideBytes / element_bytes;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const std::int64_t stride = stride_of(tensor, axis);
    const auto reject = [&](const char* remedy) {
      fail(KILN_INVALID_ARGUMENT, "{} has stride {} along {}; {}", rule.name, stride,
           axis_name(rule, axis), remedy);
    };
    if (stride <= -limit || stride >= limit) reject("keep strides under 2^40 bytes");
    if (axis == tensor.ndim - 1) {
      if (rule.layout != Layout::kAnyStrides && stride != 1) reject("make that axis contiguous");
    } else if (rule.layout == Layout::kVectorRows &&
               (stride <= 0 || stride * element_bytes % kVectorBytes != 0)) {
      reject("make it a positive multiple of 16 bytes");
    }
  }
}

// Each axis must step over all that the axes of smaller stride reach.
void check_no_overlap(const DLTensor& tensor, const TensorRule& rule) {
  // In doubles, since a reach may pass 2^63; it is exact wherever it is near a stride.
  const auto step = [&](int axis) {
    return std::abs(static_cast<double>(stride_of(tensor, axis)));
  };
  for (int outer = 0; outer < tensor.ndim; ++outer) {
    if (tensor.shape[outer] == 1) continue;
    double reach = 0;
    for (int inner = 0; inner < tensor.ndim; ++inner) {
      if (inner == outer || step(inner) > step(outer)) continue;
      reach += step(inner) * static_cast<double>(tensor.shape[inner] - 1);
    }
    if (reach >= step(outer)) {
      fail(KILN_INVALID_ARGUMENT,
           "{} overlaps itself, with stride {} along {}; give each output element its own memory",
           rule.name, stride_of(tensor, outer), axis_name(rule, outer));
    }
  }
}

void check_cpu_value(const DLTensor& tensor, const TensorRule& rule) {
  check_dtype(tensor, rule);
  if (tensor.data == nullptr) {
    fail(KILN_INVALID_ARGUMENT, "{} has NULL data; point it at one value", rule.name);
  }
  check_address(tensor, rule);
}

void check_cpu_scale(const DLTensor& tensor, const TensorRule& rule) {
  check_cpu_value(tensor, rule);
  const float value = *address_of<const float>(tensor);
  if (!std::isfinite(value) || value <= 0) {
    fail(KILN_INVALID_ARGUMENT, "{} is {}; pass a finite positive number", rule.name, value);
  }
}

}  // namespace

void check_tensor(const DLTensor* tensor, int device, const TensorRule& rule) {
  if (tensor == nullptr) {
    fail(KILN_INVALID_ARGUMENT, "{} is NULL; pass {} {}", rule.name, describe_dtypes(rule),
         describe_axes(rule));
  }
  check_device(*tensor, device, rule);
  check_dtype(*tensor, rule);
  check_shape(*tensor, rule);
  if (std::ranges::count(shape_of(*tensor), 0) != 0) return;
  check_address(*tensor, rule);
  check_strides(*tensor, rule);
  if (rule.access == Access::kWrite) check_no_overlap(*tensor, rule);
}

void check_scalar(const DLTensor& tensor, int device, const TensorRule& rule) {
  if (!is_on_cpu(tensor)) return check_tensor(&tensor, device, rule);
  check_shape(tensor, rule);
  check_cpu_value(tensor, rule);
}

void check_scale(const DLTensor* tensor, int device, const char* name, std::optional<Axis> heads,
                 std::optional<Axis> requests) {
  if (tensor == nullptr) return;
  const int rank = tensor->ndim;
  const bool single = rank == 0 || (rank == 1 && tensor->shape != nullptr && tensor->shape[0] == 1);
  if (single && is_on_cpu(*tensor)) {
    check_cpu_scale(*tensor, {name, {kFloat32}, {}});
  } else if (rank == 0) {
    check_tensor(tensor, device, {name, {kFloat32}, {}});
  } else if (single || !heads) {
    check_tensor(tensor, device, {name, {kFloat32}, {{"values", 1}}});
  } else if (rank == 1 || !requests) {
    check_tensor(tensor, device, {name, {kFloat32}, {*heads}});
  } else {
    check_tensor(tensor, device, {name, {kFloat32}, {*requests, *heads}});
  }
}

void check_absent(const DLTensor* tensor, const char* name, const char* reason) {
  if (tensor != nullptr) fail(KILN_INVALID_ARGUMENT, "{} is set, but {}; pass NULL", name, reason);
}

}  // namespace kiln
