#pragma once

#include "delta_rule/request.cuh"

// One head's state in the pool, from a thread's first row and column on. Row r is value channel r,
// and holds a number for each key channel.
struct PooledState {
  static constexpr int kBytes = kFloatState ? 4 : 2;

  char* origin;

  KILN_DEVICE PooledState(const Params& params, int slot, int value_head, int row, int column)
      : origin(static_cast<char*>(params.state.data) +
               (offset_in(params.state, slot, value_head) + row * kHeadDim + column) * kBytes) {}

  // kCount neighbours, as one access.
  template <int kCount>
  KILN_DEVICE void load(float* values, int row, int column) const {
    Floats<kCount> loaded;
    if constexpr (kFloatState) {
      loaded = Floats<kCount>::load(address(row, column));
    } else {
      loaded = widen(Pairs<kCount>::load(address(row, column)));
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = loaded[i];
  }

  template <int kCount>
  KILN_DEVICE void store(const float* values, int row, int column) const {
    Floats<kCount> stored;
#pragma unroll
    for (int i = 0; i < kCount; ++i) stored[i] = values[i];
    if constexpr (kFloatState) {
      stored.store(address(row, column));
    } else {
      narrow(stored).store(address(row, column));
    }
  }

 private:
  KILN_DEVICE char* address(int row, int column) const {
    return origin + (row * kHeadDim + column) * kBytes;
  }
};
