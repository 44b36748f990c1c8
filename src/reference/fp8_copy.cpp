#include "reference/fp8_copy.h"

#include "descriptor/tensor.h"
#include "descriptor/tensor_check.h"
#include "driver/driver.h"
#include "reference/row_judge.h"

namespace kiln::reference {
namespace {

constexpr Index kGroup = 128;

}  // namespace

Fp8Copy::Fp8Copy(const DLTensor& source, bool power_of_two, bool strided)
    : source_(source),
      power_of_two_(power_of_two),
      values_(kFloat8E4m3, {source.shape[0], source.shape[1]}, strided ? kVectorLength : 0),
      scales_(kFloat32, {source.shape[0], source.shape[1] / kGroup}, strided ? 1 : 0,
              strided ? std::vector{1, 0} : std::vector{0, 1}) {
  const OwnedStream stream;
  values_.upload(stream.handle());
  scales_.upload(stream.handle());
}

void Fp8Copy::poison(CUstream stream) const {
  values_.restore(stream);
  scales_.restore(stream);
}

std::vector<Bits> Fp8Copy::download_source(CUstream stream) const {
  if (source_.shape[0] == 0) return {};
  std::vector<Bits> bits((source_.shape[0] - 1) * stride_of(source_, 0) + source_.shape[1]);
  check(driver().cuMemcpyDtoHAsync(bits.data(), reinterpret_cast<CUdeviceptr>(address_of(source_)),
                                   bits.size() * sizeof(Bits), stream),
        "downloading a tensor");
  synchronize(stream);
  return bits;
}

void Fp8Copy::verify(CUstream stream, Verdict& verdict) {
  const std::vector<Bits> source = download_source(stream);
  values_.download(stream);
  scales_.download(stream);
  const auto widened = source_.dtype.code == kDLBfloat ? widen<true> : widen<false>;
  RowJudge judge;
  std::vector<Expected> row(kGroup);
  for (Index token = 0; token < source_.shape[0]; ++token) {
    for (Index group = 0; group < source_.shape[1] / kGroup; ++group) {
      const Index first = token * stride_of(source_, 0) + group * kGroup;
      double largest = 0;
      for (Index i = 0; i < kGroup; ++i) {
        row[i].value = widened(source[first + i]);
        largest = std::max(largest, std::abs(row[i].value));
      }
      double wanted = std::max(largest / largest_fp8(kE4m3Format), 0x1p-126);
      if (power_of_two_) wanted = std::exp2(std::ceil(std::log2(wanted)));
      const double scale = scales_.take(scales_.offset({token, group}));
      judge.check_value(scale, {wanted, 0x1p-23 * wanted}, "out_scales", token, group);
      for (Expected& each : row)
        each = {each.value / scale, 0x1p-23 * std::abs(each.value / scale)};
      judge.check_row(values_, values_.offset({token, group * kGroup}), row, "out_fp8", token,
                      group);
    }
  }
  if (const Verdict found = judge.verdict(); !found.passed) reject(verdict, found.detail);
  values_.check_rest_unchanged("out_fp8", verdict);
  scales_.check_rest_unchanged("out_scales", verdict);
}

}  // namespace kiln::reference
