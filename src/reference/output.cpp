#include "reference/output.h"

#include <fmt/format.h>

#include <algorithm>

#include "reference/compare.cuh"

namespace kiln::reference {
namespace {

constexpr Index kMarginElements = 1024;
constexpr Index kExamples = 6;

}  // namespace

void Faults::add(const std::function<std::string()>& describe) {
  if (++count_ <= kExamples) examples_ += "\n  " + describe();
}

void Faults::report(const std::string& what, Verdict& verdict) const {
  if (count_ > 0) reject(verdict, fmt::format("{} {}:{}", count_, what, examples_));
}

void reject(Verdict& verdict, const std::string& reason) {
  verdict.passed = false;
  verdict.detail += verdict.detail.empty() ? reason : "\n" + reason;
}

Output::Output(const Strided& layout, ElementType element, const KernelLoader& load)
    : layout_(layout),
      compare_(load(kernel_spec("compare", element))),
      find_stray_(load(kernel_spec("find_stray", element))),
      reports_(allocate<RowReport>(layout.rows * layout.groups)),
      stray_(allocate<Index>(1)) {
  layout_.first = kMarginElements;
  buffer_ = allocate<Bits>(end_of(layout_) + kMarginElements);
}

std::vector<KernelSpec> Output::kernels(ElementType element) {
  return {kernel_spec("compare", element), kernel_spec("find_stray", element)};
}

const DeviceBuffer& Output::expected() {
  if (expected_.bytes() == 0) {
    expected_ = allocate<float>(layout_.rows * layout_.groups * layout_.width);
  }
  return expected_;
}

Verdict Output::verify(const Rules& rules, CUstream stream) {
  Verdict verdict{.passed = true};
  check_rows(rules, stream, verdict);
  check_poison(rules.writable_rows, stream, verdict);
  return verdict;
}

void Output::check_rows(const Rules& rules, CUstream stream, Verdict& verdict) {
  const Index count = rules.compared_rows * layout_.groups;
  launch(compare_,
         CompareParams{.threads = count,
                       .got = data_of<Bits>(buffer_),
                       .layout = layout_,
                       .expected = data_of<float>(expected()),
                       .reports = data_of<RowReport>(reports_),
                       .least_rms = rules.least_rms,
                       .term_sizes = rules.term_sizes},
         stream);
  const std::vector<RowReport> reports = to_host<RowReport>(reports_, stream);

  Faults faults;
  Index last_wrong = 0;
  const auto name = [&](Index i) { return rules.name_row(i / layout_.groups, i % layout_.groups); };
  for (Index i = 0; i < count; ++i) {
    const RowReport& report = reports[i];
    verdict.worst_row_error = std::max<double>(verdict.worst_row_error, report.error);
    if (report.error <= rules.tolerance) continue;
    last_wrong = i;
    faults.add([&] {
      // Only the poison widens to a NaN with its sign set: a GPU's arithmetic makes positive ones.
      const bool unwritten = std::isnan(report.got) && std::signbit(report.got);
      return fmt::format("{}: error {:.3g}; element {} is {}, expected {:.5g}", name(i),
                         report.error, report.worst_column,
                         unwritten ? "poison" : fmt::format("{:.5g}", report.got), report.expected);
    });
  }
  if (verdict.worst_row_error <= rules.tolerance) return;
  faults.report(fmt::format("of {} rows are off by more than {:.2g}, the last being {}", count,
                            rules.tolerance, name(last_wrong)),
                verdict);
}

void Output::check_poison(Index writable_rows, CUstream stream, Verdict& verdict) const {
  Strided writable = layout_;
  writable.rows = writable_rows;
  upload(stray_, std::vector<Index>{-1}, stream);
  launch(find_stray_,
         StrayParams{.threads = static_cast<Index>(buffer_.bytes() / sizeof(Vector<Bits>)),
                     .buffer = data_of<Bits>(buffer_),
                     .layout = writable,
                     .stray = data_of<Index>(stray_)},
         stream);
  const Index stray = to_host<Index>(stray_, stream).front();
  if (stray < 0) return;
  reject(verdict, fmt::format("out was written outside its {} live tokens, at element offset {} "
                              "(token stride {}, head stride {})",
                              writable_rows, stray - layout_.first, layout_.row_stride,
                              layout_.group_stride));
}

}  // namespace kiln::reference
