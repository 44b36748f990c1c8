// What Mamba's kernels share: the step size, and states in the pool.
#pragma once

#include "common/state_batch.cuh"
#include "common/threads.cuh"
#include "mamba/params.h"

using namespace kiln::mamba;

constexpr int kChannels = kHeads * kHeadDim;  // in Mamba-1, kHeadDim is 1
constexpr int kGroupChannels = kChannels / kGroups;

// Steps are often below 1e-3, where the logarithm of a rounded 1 + e^x has few right digits. The
// polynomial is ln(1 + e) / e on [0, 1], to 1.5e-6.
KILN_DEVICE float softplus(float x) {
  const float e = fast_exp2(-kLog2E * fabsf(x));
  float ratio = 0.0138143843f;
  ratio = fmaf(ratio, e, -0.0654074119f);
  ratio = fmaf(ratio, e, 0.148084719f);
  ratio = fmaf(ratio, e, -0.234434196f);
  ratio = fmaf(ratio, e, 0.330948513f);
  ratio = fmaf(ratio, e, -0.499856626f);
  ratio = fmaf(ratio, e, 0.999998541f);
  return fmaf(ratio, e, fmaxf(x, 0.0f));
}

KILN_DEVICE float step_size(float biased_dt, float least, float most) {
  return fminf(fmaxf(softplus(biased_dt), least), most);
}

// Some columns of each row. An address takes three instructions, where row_of's takes six.
class Columns {
 public:
  KILN_DEVICE Columns(const TokenRows& rows, int first_column, int first_row = 0)
      : first_(reinterpret_cast<char*>(row_of(rows, first_row) + first_column)),
        row_bytes_(rows.stride * sizeof(Element)) {}

  KILN_DEVICE void* operator[](u32 row) const { return first_ + row * row_bytes_; }

 private:
  char* first_;
  u64 row_bytes_;
};

KILN_DEVICE float value_or_zero(const float* values, int index) {
  return values != nullptr ? values[index] : 0.0f;
}

// A slot's values from `first` on, or a float32 state elsewhere. Offsets from there are constants,
// so they cost no registers.
template <bool kFloat = kFloatState>
class StateValues {
 public:
  KILN_DEVICE StateValues(void* states, i64 first)
      : first_(static_cast<char*>(states) + first * kValueBytes) {}

  KILN_DEVICE void* address(int offset) const { return first_ + offset * kValueBytes; }

  template <int kCount>
  KILN_DEVICE Floats<kCount> load(int offset) const {
    if constexpr (kFloat) {
      return Floats<kCount>::load(address(offset));
    } else {
      return widen(Pairs<kCount>::load(address(offset)));
    }
  }

  template <int kCount>
  KILN_DEVICE void store(int offset, const Floats<kCount>& values) const {
    if constexpr (kFloat) {
      values.store(address(offset));
    } else {
      narrow(values).store(address(offset));
    }
  }

 private:
  static constexpr int kValueBytes = kFloat ? 4 : 2;

  char* first_;
};

KILN_DEVICE StateValues<> pooled_state(const Params& params, int slot, int first) {
  return {params.state, slot * params.slot_stride + first};
}
