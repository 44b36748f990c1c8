#include "reference/float_output.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace kiln::reference {
namespace {

constexpr Index kMarginElements = 1024;
constexpr unsigned kPoisonWord = 0xffffffffU;

}  // namespace

FloatOutput::FloatOutput(Index rows, Index width, Index gap)
    : layout_{.rows = rows, .width = width, .row_stride = width + gap, .first = kMarginElements},
      buffer_(allocate<float>(end_of(layout_) + kMarginElements)),
      expected_(allocate<float>(rows * width)) {}

void FloatOutput::verify(const char* name, double tolerance, CUstream stream,
                         Verdict& verdict) const {
  std::vector<unsigned> words = to_host<unsigned>(buffer_, stream);
  const std::vector<float> expected = to_host<float>(expected_, stream);
  Faults faults;
  for (Index row = 0; row < layout_.rows; ++row) {
    double squared_error = 0;
    double squared_norm = 0;
    for (Index column = 0; column < layout_.width; ++column) {
      const double got =
          std::bit_cast<float>(std::exchange(words[layout_.offset(row, 0) + column], kPoisonWord));
      const double wanted = expected[row * layout_.width + column];
      squared_error += (got - wanted) * (got - wanted);
      squared_norm += wanted * wanted;
    }
    const double error = squared_error == 0 ? 0 : std::sqrt(squared_error / squared_norm);
    verdict.worst_row_error = std::max(verdict.worst_row_error, error);
    if (!(error <= tolerance)) {
      faults.add([&] { return fmt::format("token {}: error {:.3g}", row, error); });
    }
  }
  faults.report(fmt::format("rows of {} are off by more than {:.2g}", name, tolerance), verdict);
  const auto stray = std::ranges::find_if(words, [](unsigned word) { return word != kPoisonWord; });
  if (stray != words.end()) {
    reject(verdict, fmt::format("{} was written outside its rows, at element offset {}", name,
                                stray - words.begin() - layout_.first));
  }
}

}  // namespace kiln::reference
