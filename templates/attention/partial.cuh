// Attention over some of a row's keys, and how such pieces merge into the output. Rounding is spelt
// out, because under batch_invariant different kernels must get the same bits.
#pragma once

#include "attention/scoring.cuh"
#include "attention/softmax.cuh"
#include "common/threads.cuh"

constexpr int kPartialRowFloats = kValueDim + kPartialExtraFloats;
constexpr int kQuadsPerRow = kValueDim / 4;

struct FoldWeights {
  float earlier;
  float later;

  KILN_DEVICE float fold(float earlier_sum, float later_sum) const {
    return fmaf(earlier_sum, earlier, __fmul_rn(later_sum, later));
  }
};

struct alignas(8) RowSoftmax {
  float maximum = kNoMaximum;
  float denominator = 0.0f;

  // Returns what the two pieces' sums must be weighted by.
  KILN_DEVICE FoldWeights absorb(const RowSoftmax& later) {
    const float larger = fmaxf(maximum, later.maximum);
    const FoldWeights weights{fast_exp2(maximum - larger), fast_exp2(later.maximum - larger)};
    denominator = weights.fold(denominator, later.denominator);
    maximum = larger;
    return weights;
  }
};

KILN_DEVICE RowSoftmax& softmax_of(float* partial_row) {
  return *reinterpret_cast<RowSoftmax*>(partial_row + kValueDim);
}

// Fills half of the row's last sector. Both halves must be written.
KILN_DEVICE void store_softmax(float* partial_row, RowSoftmax softmax, int half) {
  reinterpret_cast<float4*>(partial_row + kValueDim)[half] = {softmax.maximum, softmax.denominator};
}

struct RowPlace {
  int request;
  int token;
  int head;
};

// For a row that has seen all its keys: returns the factor from its sums to its output.
KILN_DEVICE float finish_row(const Output& output, RowPlace place, RowSoftmax row, bool write_lse) {
  float factor = 1.0f;
  if constexpr (kSinks) {
    factor = row.absorb({__fmul_rn(output.sinks[place.head], kLog2E), 1.0f}).earlier;
  }
  if constexpr (kHasHeadScales) {
    factor *= scale_of(output.v_scale, place.request, u32(place.head) / kGroup);
  }
  if (write_lse && output.lse.data != nullptr) {
    *reinterpret_cast<float*>(token_address(output.lse, place.token, place.head)) =
        log_sum_exp(row.maximum, row.denominator);
  }
  return factor * normalizer(row.denominator);
}

// Adding 0 gives every zero the same sign.
KILN_DEVICE u32 output_pair(float first, float second, float factor) {
  return pack(fmaf(first, factor, 0.0f), fmaf(second, factor, 0.0f));
}

// Four neighbouring dimensions of one row.
struct Partial {
  float4 sum = {0.0f, 0.0f, 0.0f, 0.0f};
  RowSoftmax softmax;

  static KILN_DEVICE Partial load(float* row, int quad) {
    return {reinterpret_cast<const float4*>(row)[quad], softmax_of(row)};
  }

  KILN_DEVICE void absorb(const Partial& later) {
    const FoldWeights weights = softmax.absorb(later.softmax);
    sum = {weights.fold(sum.x, later.sum.x), weights.fold(sum.y, later.sum.y),
           weights.fold(sum.z, later.sum.z), weights.fold(sum.w, later.sum.w)};
  }

  // Under one maximum, which is quicker than absorbing them in turn.
  template <int kCount>
  static KILN_DEVICE Partial of_all(const Partial (&parts)[kCount]) {
    Partial all;
#pragma unroll
    for (const Partial& each : parts) {
      all.softmax.maximum = fmaxf(all.softmax.maximum, each.softmax.maximum);
    }
#pragma unroll
    for (const Partial& each : parts) {
      all.add(each, fast_exp2(each.softmax.maximum - all.softmax.maximum));
    }
    return all;
  }

  KILN_DEVICE Partial of_lane_xor(int distance) const {
    const auto other = [&](float own) { return __shfl_xor_sync(kAllLanes, own, distance); };
    return {{other(sum.x), other(sum.y), other(sum.z), other(sum.w)},
            {other(softmax.maximum), other(softmax.denominator)}};
  }

  KILN_DEVICE void add(const Partial& other, float weight) {
    sum = {fmaf(other.sum.x, weight, sum.x), fmaf(other.sum.y, weight, sum.y),
           fmaf(other.sum.z, weight, sum.z), fmaf(other.sum.w, weight, sum.w)};
    softmax.denominator = fmaf(other.softmax.denominator, weight, softmax.denominator);
  }

  KILN_DEVICE void write_output(const Output& output, RowPlace place, int quad) const {
    const float factor = finish_row(output, place, softmax, quad == 0);
    reinterpret_cast<uint2*>(token_address(output.out, place.token, place.head))[quad] = {
        output_pair(sum.x, sum.y, factor), output_pair(sum.z, sum.w, factor)};
  }
};
