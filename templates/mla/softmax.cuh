// A row's running softmax, and the fold of two results over different keys.
//
// Batch invariance needs the same bits wherever this code is inlined, so each rounding is explicit.
#pragma once

#include "attention/softmax.cuh"
#include "common/memory.cuh"
#include "mla/rows.cuh"

// A factor for a row's earlier sums. Maxima are whole numbers, so it is a power of two, or 0.
struct Rescale {
  unsigned char biased_exponent = 127;

  KILN_DEVICE float factor() const { return __uint_as_float(u32{biased_exponent} << 23); }
};

struct alignas(8) RowSoftmax {
  float maximum = kNoMaximum;
  float denominator = 0.0f;

  // Takes in the largest of some new scores.
  KILN_DEVICE Rescale raise(float top_score, float scale) {
    const float top = __fmul_rn(top_score, scale);
    const float raised = top > maximum + kMaximumSlack ? ceilf(top) : maximum;
    const Rescale rescale{static_cast<unsigned char>(__float2uint_rz(maximum - raised + 127.0f))};
    maximum = raised;
    denominator = __fmul_rn(denominator, rescale.factor());
    return rescale;
  }

  KILN_DEVICE float weigh(float score, float scale) {
    const float probability = fast_exp2(__fmaf_rn(score, scale, -maximum));
    denominator = __fadd_rn(denominator, probability);
    return probability;
  }
};

KILN_DEVICE RowSoftmax& softmax_of_partial(char* row, int column) {
  constexpr int kColumnBytes = kInvariant ? sizeof(float) : sizeof(Element);
  return reinterpret_cast<RowSoftmax*>(row + kValueDim * kColumnBytes)[column / 64];
}

// Joins two results. One that saw no key leaves the other's bits as they are.
struct Fold {
  float earlier_weight;
  float later_weight;
  RowSoftmax joined;

  KILN_DEVICE Fold(RowSoftmax earlier, RowSoftmax later) {
    joined.maximum = fmaxf(earlier.maximum, later.maximum);
    earlier_weight = fast_exp2(earlier.maximum - joined.maximum);
    later_weight = fast_exp2(later.maximum - joined.maximum);
    joined.denominator = (*this)(earlier.denominator, later.denominator);
  }

  KILN_DEVICE float operator()(float earlier, float later) const {
    return __fmaf_rn(later, later_weight, __fmul_rn(earlier, earlier_weight));
  }
};

// They are read last of all, when nothing would hide a miss.
KILN_DEVICE void prefetch_sinks(const Params& params) {
  if (kSinks && threadIdx.x < kHeads) prefetch_to_l1(params.sinks + threadIdx.x);
}

// For a row that has seen all its keys. Returns the factor that this puts on its sums.
KILN_DEVICE float add_sink(const Params& params, u32 row, RowSoftmax& softmax) {
  if constexpr (!kSinks) return 1.0f;
  const Fold fold(softmax, {__fmul_rn(params.sinks[row % kHeads], kLog2E), 1.0f});
  softmax = fold.joined;
  return fold.earlier_weight;
}

KILN_DEVICE float output_scale(const Params& params, RowSoftmax softmax, float sink_factor) {
  const float scale = __fmul_rn(normalizer(softmax.denominator), cache_scale(params));
  return kSinks ? __fmul_rn(scale, sink_factor) : scale;
}

KILN_DEVICE void store_lse(const Params& params, u32 row, RowSoftmax softmax) {
  if (params.lse.data == nullptr) return;
  *reinterpret_cast<float*>(query_row(params.lse, row)) =
      log_sum_exp(softmax.maximum, softmax.denominator);
}
