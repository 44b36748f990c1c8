#pragma once

#include "delta_rule/request.cuh"

// One head's state in the pool. Row r is value channel r, and holds a number for each key channel.
struct PooledState {
  static constexpr int kBytes = kFloatState ? 4 : 2;

  char* first;
  i64 row_bytes;

  KILN_DEVICE PooledState(const Params& params, int slot, int value_head)
      : first(static_cast<char*>(params.state.data) +
              offset_in(params.state, slot, value_head) * kBytes),
        row_bytes(params.state.strides[2] * kBytes) {}

  // kCount neighbours, as one access.
  template <int kCount>
  KILN_DEVICE void load(float* values, int row, int column) const {
    const auto words = *address<kCount>(row, column);
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float2 pair = kFloatState ? float2{__uint_as_float(words.bits[i * kBytes / 4]),
                                               __uint_as_float(words.bits[(i + 1) * kBytes / 4])}
                                      : unpack(words.bits[i / 2]);
      values[i] = pair.x;
      values[i + 1] = pair.y;
    }
  }

  template <int kCount>
  KILN_DEVICE void store(const float* values, int row, int column) const {
    Words<kCount> words;
#pragma unroll
    for (int i = 0; i < kCount * kBytes / 4; ++i) {
      words.bits[i] =
          kFloatState ? __float_as_uint(values[i]) : pack(values[2 * i], values[2 * i + 1]);
    }
    *address<kCount>(row, column) = words;
  }

 private:
  template <int kCount>
  struct alignas(kCount * kBytes) Words {
    u32 bits[kCount * kBytes / 4];
  };

  template <int kCount>
  KILN_DEVICE Words<kCount>* address(int row, int column) const {
    return reinterpret_cast<Words<kCount>*>(first + row * row_bytes + column * kBytes);
  }
};
