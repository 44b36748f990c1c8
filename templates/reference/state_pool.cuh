// A pool of states, and beside it the floats that it should hold after a run.
#pragma once

#include "reference/fill.cuh"

namespace kiln::reference {

// A request that has a slot. The host has resolved every optional argument.
struct Sequence {
  int begin = 0;
  int end = 0;
  int slot = 0;
  bool has_state = false;
};

// [tokens, any width] elements.
struct InputRows {
  const Bits* data = nullptr;
  Index stride = 0;

  template <bool kBf16>
  [[nodiscard]] KILN_PORTABLE float at(Index token, Index column) const {
    return widen<kBf16>(data[token * stride + column]);
  }
};

struct PoolParams {
  Index threads = 0;
  void* values = nullptr;
  bool is_float = false;
  float* expected = nullptr;  // at the same offsets
  Index slot_stride = 0;
  // For draw_states.
  const Byte* blank_slots = nullptr;  // these get NaN
  unsigned long long seed = 0;
  float deviation = 1;
  // For compare_states. A row of a smaller root mean square is judged as if it had the least.
  Index row_length = 0;
  float least_rms = 0;
  float* row_errors = nullptr;
};

// A thread for each value.
template <bool kBf16>
KILN_PORTABLE void draw_states(const PoolParams& p, Index thread) {
  float value = p.deviation * normal(hash(hash(p.seed) + thread));
  if (p.blank_slots[thread / p.slot_stride] != 0) value = reinterpret_bits<float>(0x7fffffffU);
  if (p.is_float) {
    static_cast<float*>(p.values)[thread] = value;
  } else {
    static_cast<Bits*>(p.values)[thread] = narrow<kBf16>(value);
    value = widen<kBf16>(narrow<kBf16>(value));
  }
  p.expected[thread] = value;
}

// A thread for each row, whose relative L2 error it finds. A NaN matches only a NaN.
template <bool kBf16>
KILN_PORTABLE void compare_states(const PoolParams& p, Index thread) {
  double squared_error = 0;
  double squared_norm = 0;
  for (Index i = thread * p.row_length; i < (thread + 1) * p.row_length; ++i) {
    const double got = p.is_float ? static_cast<const float*>(p.values)[i]
                                  : widen<kBf16>(static_cast<const Bits*>(p.values)[i]);
    const double wanted = p.expected[i];
    if (got != got && wanted != wanted) continue;  // NOLINT(misc-redundant-expression)
    squared_error += (got - wanted) * (got - wanted);
    squared_norm += wanted * wanted;
  }
  const double least = static_cast<double>(p.row_length) * p.least_rms * p.least_rms;
  const double error = squared_error == 0 ? 0 : sqrt(squared_error / fmax(squared_norm, least));
  p.row_errors[thread] = error < infinity() ? static_cast<float>(error) : infinity();
}

}  // namespace kiln::reference
