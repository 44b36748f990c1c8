#include "reference/residual_problem.h"

#include <fmt/format.h>

#include <array>
#include <cmath>

#include "driver/driver.h"
#include "reference/compare.cuh"
#include "reference/token_workload.h"

namespace kiln::reference {
namespace {

// Rows differ in size, or taking the wrong row's norm would go unnoticed.
constexpr std::array kRowSizes = {0.5, 1.0, 2.0};

void copy(const DeviceBuffer& to, const DeviceBuffer& from, CUstream stream) {
  check(driver().cuMemcpyDtoDAsync(to.address(), from.address(), from.bytes(), stream),
        "copying a tensor");
}

Strided layout_of(const std::vector<Index>& shape, bool strided) {
  Strided layout{.rows = shape.size() > 1 ? shape[0] : 1,
                 .groups = shape.size() > 2 ? shape[1] : 1,
                 .width = shape.back()};
  const Index pitch = layout.width + (strided ? kVectorLength : 0);
  layout.row_stride = strided ? pitch : pitch * layout.groups;
  layout.group_stride = strided ? pitch * std::max<Index>(layout.rows, 1) : pitch;
  return layout;
}

}  // namespace

ResidualWorkload parse_residual_workload(const Json& workload, const Fields& options) {
  return {.tokens = parse_tokens(workload, "residual workload"),
          .strided = options.boolean("strided", false),
          .magnitude = options.number("magnitude", 1e-3, 1e3, 1),
          .sharpness = options.number("sharpness", 1e-3, 1e3, 1)};
}

Limits residual_limits(const Json& workload) {
  return {.max_tokens = parse_tokens(workload, "residual workload"), .max_requests = 0};
}

std::vector<Json> residual_edge_workloads() {
  return {token_workload("1-token", 1),
          token_workload("no-tokens", 0),
          token_workload("301-tokens", 301),
          token_workload("strided", 19, {{"strided", true}}),
          token_workload("tiny", 9, {{"magnitude", 1e-3}}),
          token_workload("huge", 9, {{"magnitude", 300}}),
          token_workload("sharp", 13, {{"sharpness", 30}})};
}

std::vector<KernelSpec> residual_kernels(const std::string& reference, const Json& descriptor) {
  const ElementType element =
      descriptor.at("dtype") == "bf16" ? ElementType::kBf16 : ElementType::kFp16;
  std::vector<KernelSpec> specs = Output::kernels(element);
  specs.push_back(kernel_spec("fill", element));
  specs.push_back(kernel_spec(reference, element));
  return specs;
}

ResidualProblem::ResidualProblem(const std::string& reference, const residual::RowFormat& format,
                                 const ResidualWorkload& workload, const KernelLoader& load)
    : element_(format.dtype),
      strided_(workload.strided),
      load_(load),
      fill_(load(kernel_spec("fill", element_))),
      reference_(load(kernel_spec(reference, element_))) {}

const DLTensor* ResidualProblem::add_elements(const char* name, const std::vector<Index>& shape,
                                              const Role& role) {
  Output rows(layout_of(shape, strided_), element_, load_);
  const Strided& layout = rows.layout();
  std::vector<std::int64_t> strides = {layout.row_stride, layout.group_stride};
  strides.resize(shape.size() - 1);
  strides.push_back(1);
  TensorView view(rows.buffer().data(), current_device(), dtype_of(element_),
                  {shape.begin(), shape.end()}, strides, layout.first);
  DeviceBuffer pristine(role.tolerance ? rows.buffer().bytes() : 0);
  elements_.push_back({name, role, std::move(rows), std::move(view), std::move(pristine)});
  return elements_.back().view.get();
}

const DLTensor* ResidualProblem::add_floats(const char* name, const std::vector<Index>& shape,
                                            const Role& role) {
  MirroredTensor values(kFloat32, shape, strided_ ? kVectorLength : 0);
  std::vector<Index> offsets = {0};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    std::vector<Index> inner;
    for (const Index offset : offsets) {
      for (Index i = 0; i < shape[axis]; ++i) {
        inner.push_back(offset + i * values.get()->strides[axis]);
      }
    }
    offsets = std::move(inner);
  }
  DeviceBuffer expected = allocate<float>(role.tolerance ? std::ssize(offsets) : 0);
  floats_.push_back({name, role, std::move(values), std::move(offsets), std::move(expected)});
  return floats_.back().values.get();
}

float* ResidualProblem::expected(const DLTensor* tensor) {
  for (Elements& each : elements_) {
    if (each.view.get() == tensor) return data_of<float>(each.rows.expected());
  }
  for (const Floats& each : floats_) {
    if (each.values.get() == tensor) return data_of<float>(each.expected);
  }
  return nullptr;
}

void ResidualProblem::poison_outputs(CUstream stream) {
  for (const Elements& tensor : elements_) {
    if (tensor.role.tolerance) copy(tensor.rows.buffer(), tensor.pristine, stream);
  }
  for (const Floats& tensor : floats_) {
    if (tensor.role.tolerance) tensor.values.restore(stream);
  }
}

Verdict ResidualProblem::verify(CUstream stream) {
  Verdict verdict{.passed = true};
  for (Elements& tensor : elements_) check(tensor, stream, verdict);
  for (Floats& tensor : floats_) check(tensor, stream, verdict);
  return verdict;
}

void ResidualProblem::redraw(std::uint64_t seed, CUstream stream) {
  std::uint64_t draws = hash(seed);
  for (Elements& tensor : elements_) draw(tensor, hash(++draws), stream);
  for (Floats& tensor : floats_) {
    if (tensor.role.deviation > 0) {
      for (const Index offset : tensor.offsets) {
        tensor.values.set(offset, tensor.role.deviation * normal(hash(++draws)));
      }
    }
    tensor.values.upload(stream);
  }
  solve(stream);
}

void ResidualProblem::draw(Elements& tensor, std::uint64_t seed, CUstream stream) const {
  const Strided& layout = tensor.rows.layout();
  tensor.rows.buffer().fill(kPoisonByte, stream);
  if (tensor.role.deviation > 0) {
    std::array<std::vector<FillRow>, kRowSizes.size()> by_size;
    for (Index i = 0; i < layout.rows * layout.groups; ++i) {
      by_size.at(hash(seed + i) % by_size.size())
          .push_back({.offset = layout.offset(i / layout.groups, i % layout.groups)});
    }
    for (std::size_t size = 0; size < by_size.size(); ++size) {
      const auto deviation = static_cast<float>(tensor.role.deviation * kRowSizes.at(size));
      fill_rows(fill_, tensor.rows.buffer(), {.width = layout.width}, by_size.at(size),
                {.seed = seed + size, .deviation = deviation}, stream);
    }
  }
  if (tensor.role.tolerance) copy(tensor.pristine, tensor.rows.buffer(), stream);
}

void ResidualProblem::check(Elements& tensor, CUstream stream, Verdict& verdict) const {
  if (!tensor.role.tolerance) return;
  const Index tokens = tensor.rows.layout().rows;
  const Verdict found = tensor.rows.verify(
      {.compared_rows = tokens,
       .writable_rows = tokens,
       .tolerance = *tensor.role.tolerance * rounding(),
       .name_row = [](Index token,
                      Index row) { return fmt::format("token {}, row {}", token, row); },
       // Below this, fp16 is subnormal.
       .least_rms = element_ == ElementType::kBf16 ? 0 : 0x1p-14F},
      stream);
  verdict.worst_row_error = std::max(verdict.worst_row_error, found.worst_row_error);
  if (!found.passed) reject(verdict, fmt::format("{}: {}", tensor.name, found.detail));
}

void ResidualProblem::check(Floats& tensor, CUstream stream, Verdict& verdict) {
  if (!tensor.role.tolerance) return;
  const std::vector<float> expected = to_host<float>(tensor.expected, stream);
  tensor.values.download(stream);
  Faults faults;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const double got = tensor.values.take(tensor.offsets[i]);
    const double slack = *tensor.role.tolerance * std::max(1.0F, std::abs(expected[i]));
    if (std::abs(got - expected[i]) <= slack) continue;
    faults.add(
        [&] { return fmt::format("value {} is {:.7g}, expected {:.7g}", i, got, expected[i]); });
  }
  faults.report(fmt::format("values of {} are wrong", tensor.name), verdict);
  tensor.values.check_rest_unchanged(tensor.name, verdict);
}

}  // namespace kiln::reference
