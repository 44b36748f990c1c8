// Judges an output: each row against the reference's, and the rest of its buffer against the
// poison.
#pragma once

#include "reference/element.cuh"

namespace kiln::reference {

constexpr unsigned char kPoisonByte = 0xff;  // repeated, a NaN of every float type
constexpr Bits kPoison = 0xffff;

struct RowReport {
  float error = 0;  // relative L2; infinite for a NaN, or for anything but 0 where 0 is expected
  int worst_column = 0;
  float got = 0;
  float expected = 0;
};

struct CompareParams {
  Index threads = 0;  // one per row and group
  const Bits* got = nullptr;
  Strided layout;
  const float* expected = nullptr;  // compact; where it is poison, so must the output be
  RowReport* reports = nullptr;
  // A row that is not 0 but has a smaller root mean square is judged as if it had this one.
  float least_rms = 0;
  // Optional, laid out as `expected`: the root sum of squares of each value's terms. A row whose
  // terms cancel is judged against these.
  const float* term_sizes = nullptr;
};

template <bool kBf16>
KILN_PORTABLE void compare(const CompareParams& p, Index thread) {
  const Bits* got = p.got + p.layout.offset(thread / p.layout.groups, thread % p.layout.groups);
  const float* expected = p.expected + thread * p.layout.width;

  RowReport report;
  double worst = -1;
  double squared_error = 0;
  double squared_norm = 0;
  double squared_terms = 0;
  for (int column = 0; column < p.layout.width; ++column) {
    if (got[column] == kPoison && reinterpret_bits<int>(expected[column]) == -1) continue;
    const float value = widen<kBf16>(got[column]);
    const double wanted = expected[column];
    double difference = fabs(value - wanted);
    if (!(difference < infinity())) difference = infinity();
    squared_error += difference * difference;
    squared_norm += wanted * wanted;
    const double terms =
        p.term_sizes != nullptr ? p.term_sizes[thread * p.layout.width + column] : 0;
    squared_terms += terms * terms;
    if (difference > worst) {
      worst = difference;
      report = {0, column, value, expected[column]};
    }
  }
  if (squared_error > 0) {
    squared_norm = fmax(squared_norm, squared_terms);
    const bool measurable = squared_norm > 0 && worst < infinity();
    squared_norm =
        fmax(squared_norm, static_cast<double>(p.layout.width) * p.least_rms * p.least_rms);
    report.error = measurable ? static_cast<float>(sqrt(squared_error / squared_norm)) : infinity();
  }
  p.reports[thread] = report;
}

struct StrayParams {
  Index threads = 0;  // one per vector of the buffer
  const Bits* buffer = nullptr;
  Strided layout;          // all that may be written
  Index* stray = nullptr;  // gets the offset of some element that lost its poison
};

KILN_PORTABLE bool contains(const Strided& layout, Index offset) {
  const Index distance = offset - layout.first;
  if (distance < 0 || layout.rows == 0) return false;
  const bool row_major = layout.row_stride >= layout.group_stride;
  const Index outer_stride = row_major ? layout.row_stride : layout.group_stride;
  const Index inner_stride = row_major ? layout.group_stride : layout.row_stride;
  const Index outer = distance / outer_stride;
  const Index inner = distance % outer_stride / inner_stride;
  const Index column = distance % outer_stride % inner_stride;
  // Equal strides mean that one axis has size 1, and `outer` then counts along the other.
  const bool outer_is_row = outer_stride == inner_stride ? layout.groups == 1 : row_major;
  return (outer_is_row ? outer : inner) < layout.rows &&
         (outer_is_row ? inner : outer) < layout.groups && column < layout.width;
}

KILN_PORTABLE void find_stray(const StrayParams& p, Index thread) {
  const Index first = thread * kVectorLength;
  if (contains(p.layout, first)) return;
  for (Index offset = first; offset < first + kVectorLength; ++offset) {
    if (p.buffer[offset] != kPoison) *p.stray = offset;
  }
}

}  // namespace kiln::reference
