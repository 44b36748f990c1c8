#include "reference/mirrored_tensor.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <ranges>

#include "driver/driver.h"
#include "ops/resources.h"
#include "reference/compare.cuh"

namespace kiln::reference {
namespace {

constexpr Index kMarginBytes = 2048;
constexpr Index kVectorBytes = 16;

int fp8_format(DLDataType dtype) {
  return dtype.code == kDLFloat8_e4m3fn ? kE4m3Format : kE5m2Format;
}

double round_to_precision(double value, double least_normal, double epsilon) {
  constexpr std::uint64_t kExponent = 0x7ffULL << 52;
  const auto binade = std::bit_cast<double>(std::bit_cast<std::uint64_t>(value) & kExponent);
  const double step = std::max(binade, least_normal) * epsilon;
  return std::rint(value / step) * step;
}

template <typename T>
T read_as(const Byte* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

}  // namespace

double round_to(DLDataType dtype, double value) {
  switch (dtype.code) {
    case kDLBfloat:
      return round_to_precision(value, 0x1p-126, 0x1p-7);
    case kDLFloat8_e4m3fn:
      return round_to_precision(std::clamp(value, -448.0, 448.0), 0x1p-6, 0x1p-3);
    case kDLFloat8_e5m2:
      return round_to_precision(std::clamp(value, -57344.0, 57344.0), 0x1p-14, 0x1p-2);
    default:
      return round_to_precision(value, 0x1p-14, 0x1p-10);
  }
}

MirroredTensor::MirroredTensor(DLDataType dtype, const std::vector<Index>& shape, Index gap,
                               std::vector<int> order) {
  if (order.empty()) {
    order.resize(shape.size());
    std::iota(order.begin(), order.end(), 0);
  }
  const Index bytes = dtype.bits / 8;
  // Rows of FP8 are padded to whole vectors, as a caller's must be.
  const Index multiple = bytes == 1 ? kVectorBytes : 1;
  std::vector<std::int64_t> strides(shape.size());
  Index reach = 1;
  for (const int axis : order | std::views::reverse) {
    strides[axis] = reach;
    reach = round_up(reach * std::max<Index>(shape[axis], 1) + gap, multiple);
  }
  inputs_.assign(reach * bytes + 2 * kMarginBytes, kPoisonByte);
  pristine_ = DeviceBuffer(inputs_.size());
  live_ = DeviceBuffer(inputs_.size());
  view_ = TensorView(live_.data(), current_device(), dtype, {shape.begin(), shape.end()}, strides,
                     kMarginBytes / bytes);
}

MirroredTensor MirroredTensor::spaced(DLDataType dtype, Index length, Index stride) {
  MirroredTensor column(dtype, {length, stride});
  column.view_->ndim = 1;
  return column;
}

Index MirroredTensor::offset(std::initializer_list<Index> indices) const {
  return std::inner_product(indices.begin(), indices.end(), get()->strides, Index{0});
}

void MirroredTensor::set(Index offset, double value) {
  const auto write = [&](auto stored) {
    std::memcpy(&inputs_[byte_of(offset)], &stored, sizeof stored);
  };
  const DLDataType dtype = get()->dtype;
  const auto single = static_cast<float>(value);
  if (dtype.code == kDLInt && dtype.bits == 64) {
    write(static_cast<std::int64_t>(value));
  } else if (dtype.code == kDLInt) {
    write(static_cast<std::int32_t>(value));
  } else if (dtype.bits == 32) {
    write(single);
  } else {
    write(dtype.code == kDLBfloat ? narrow<true>(single) : narrow<false>(single));
  }
}

void MirroredTensor::upload(CUstream stream) const {
  reference::upload(pristine_, inputs_, stream);
  restore(stream);
  synchronize(stream);
}

void MirroredTensor::restore(CUstream stream) const {
  if (get() == nullptr) return;
  check(driver().cuMemcpyDtoDAsync(live_.address(), pristine_.address(), live_.bytes(), stream),
        "restoring a tensor");
}

void MirroredTensor::download(CUstream stream) { results_ = to_host<Byte>(live_, stream); }

double MirroredTensor::take(Index offset) {
  const double value = read(results_, offset);
  std::copy_n(&inputs_[byte_of(offset)], element_bytes(), &results_[byte_of(offset)]);
  return value;
}

void MirroredTensor::check_rest_unchanged(const char* name, Verdict& verdict) const {
  if (results_ == inputs_) return;
  const Index byte = std::ranges::mismatch(results_, inputs_).in1 - results_.begin();
  reject(verdict, fmt::format("{} was written where it must not be, at element offset {}", name,
                              byte / element_bytes() - kMarginBytes / element_bytes()));
}

Index MirroredTensor::byte_of(Index offset) const {
  return kMarginBytes + offset * element_bytes();
}

double MirroredTensor::read(const std::vector<Byte>& bytes, Index offset) const {
  const Byte* address = &bytes[byte_of(offset)];
  const DLDataType dtype = get()->dtype;
  if (dtype.code == kDLInt) {
    return dtype.bits == 64 ? static_cast<double>(read_as<std::int64_t>(address))
                            : read_as<std::int32_t>(address);
  }
  if (dtype.code == kDLFloat8_e8m0fnu) return std::ldexp(1, *address - 127);
  if (dtype.bits == 8) return widen_fp8(fp8_format(dtype), *address);
  if (dtype.bits == 32) return read_as<float>(address);
  const auto bits = read_as<Bits>(address);
  return dtype.code == kDLBfloat ? widen<true>(bits) : widen<false>(bits);
}

}  // namespace kiln::reference
