// A warp's sums for 16 rows and kColumns columns, in the layout that mma and wgmma share: with
// g = lane / 4 and q = lane % 4, sum i holds row g + 8(i / 2 % 2) and column 8(i / 4) + 2q + i % 2.
#pragma once

#include "mla/fp8_output.cuh"
#include "mla/rotation.cuh"
#include "mla/schedule.cuh"
#include "mla/softmax.cuh"

template <int kColumns>
struct Accumulator {
  static constexpr int kSums = kColumns / 2;

  float sums[kSums];

  KILN_DEVICE void clear() {
#pragma unroll
    for (float& sum : sums) sum = 0.0f;
  }

  // `rows` has one for each of the warp's rows.
  KILN_DEVICE void rescale(const Rescale* rows) {
    const Rescale* own = rows + lane_index() / 4;
    const float factor[2] = {own[0].factor(), own[8].factor()};
    if (!__any_sync(kAllLanes, factor[0] != 1.0f || factor[1] != 1.0f)) return;
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] *= factor[i / 2 % 2];
  }

  // For the warps that hold the last columns. The turn is linear, so partial results take it as
  // well and the merge kernel needs no angles.
  KILN_DEVICE void unrotate(Angle lane_angle) {
    const int lane = fresh_lane();
    float* rope = sums + kSums - kRopeDim / 2;
#pragma unroll
    for (int i = 0; i < kRopeDim / 2; i += 4) {
      const Angle angle = lane_angle.of_lane(i + lane % 4).inverse();
#pragma unroll
      for (int pair = i; pair < i + 4; pair += 2) {
        const float2 turned = angle.turn({rope[pair], rope[pair + 1]});
        rope[pair] = turned.x;
        rope[pair + 1] = turned.y;
      }
    }
  }

  // Writes the segment's result. `totals` has one for each of the block's rows.
  KILN_DEVICE void finish(const Params& params, const Segment& segment, const RowSoftmax* totals,
                          int first_row, int first_column) {
    if (first_row >= segment.rows) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + fresh_lane() / 4 + 8 * half;
      const bool exists = row < segment.rows;
      float* own = sums + 2 * half;
      RowSoftmax softmax = totals[row];
      if constexpr (kInvariant) {
        if (segment.continues && exists) {
          softmax = fold_in(partial_row(params, leading_partial(blockIdx.x) + row), first_column,
                            own, softmax);
        }
        __syncwarp();
      }
      if (segment.partial == kToOutput) {
        const float sink_factor = add_sink(params, segment.first_row + row, softmax);
        if (exists && first_column == 0 && fresh_lane() % 4 == 0) {
          store_lse(params, segment.first_row + row, softmax);
        }
        if constexpr (kFp8Out) {
          store_fp8(params, segment.first_row + row, exists, first_column, own,
                    output_scale(params, softmax, sink_factor));
        } else {
          store_output(query_row(params.out, segment.first_row + row), exists, first_column, own,
                       output_scale(params, softmax, sink_factor));
        }
      } else {
        store_partial(partial_row(params, segment.partial + row), exists, first_column, own,
                      softmax);
      }
      __syncwarp();
    }
  }

 private:
  static KILN_DEVICE float2* lane_pairs(char* row, int first_column) {
    return reinterpret_cast<float2*>(row) + first_column / 2 + fresh_lane() % 4;
  }

  static KILN_DEVICE RowSoftmax fold_in(char* row, int first_column, float* own,
                                        RowSoftmax softmax) {
    const Fold fold(softmax_of_partial(row, first_column), softmax);
    const float2* pairs = lane_pairs(row, first_column);
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const float2 earlier = pairs[i];
      own[i] = fold(earlier.x, own[i]);
      own[i + 1] = fold(earlier.y, own[i + 1]);
    }
    return fold.joined;
  }

  static KILN_DEVICE void store_partial(char* row, bool exists, int first_column, const float* own,
                                        RowSoftmax softmax) {
    if constexpr (!kInvariant) {
      store_output(row, exists, first_column, own, normalizer(softmax.denominator));
    } else if (exists) {
      float2* pairs = lane_pairs(row, first_column);
#pragma unroll
      for (int i = 0; i < kSums; i += 4) pairs[i] = {own[i], own[i + 1]};
    }
    // A sector that is only partly written would be completed from DRAM when it is read.
    const int column = fresh_lane() % 4 * 64;
    if (exists && column < kColumns) softmax_of_partial(row, first_column + column) = softmax;
  }

  // Neighbouring lanes trade pairs, so that a row's four lanes write a whole 32-byte sector.
  static KILN_DEVICE void store_output(char* row, bool exists, int first_column, const float* own,
                                       float scale) {
    const int lane = fresh_lane();
    const bool odd = lane % 2 != 0;
    uint2* target = reinterpret_cast<uint2*>(row) + first_column / 4 + lane % 2 * 2 + lane / 2 % 2;
#pragma unroll
    for (int i = 0; i < kSums; i += 8) {
      const u32 left = pack(own[i] * scale, own[i + 1] * scale);
      const u32 right = pack(own[i + 4] * scale, own[i + 5] * scale);
      const u32 traded = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
      if (exists) target[i / 2] = {odd ? traded : left, odd ? right : traded};
    }
  }

  // Of the two words, a lane keeps the one that its `bit` names, and gets its partner's like one.
  static KILN_DEVICE void trade(u32& first, u32& second, int lane, int bit) {
    const bool upper = (lane & bit) != 0;
    const u32 traded = __shfl_xor_sync(kAllLanes, upper ? first : second, bit);
    first = upper ? traded : first;
    second = upper ? second : traded;
  }

  // A run of 64 columns is two groups. A row's four lanes transpose it, and each writes 16 bytes.
  static KILN_DEVICE void store_fp8(const Params& params, u32 row, bool exists, int first_column,
                                    const float* own, float scale) {
    static_assert(kOutGroupDim == 32 && kColumns <= 4 * 64);
    const int lane = fresh_lane() % 4;
    uint4* target = reinterpret_cast<uint4*>(query_row(params.out, row) + first_column) + lane;
    u32 own_exponents = 0;  // of the run whose number is this lane's
#pragma unroll
    for (int run = 0; run < kColumns / 64; ++run) {
      const auto sums_of = [&](int word) -> float4 {
        const float* first = own + 32 * run + 8 * word;
        return {first[0], first[1], first[4], first[5]};
      };
      const auto exponent_of = [&](int group) {
        return out_exponent(
            fmaxf(largest_magnitude(sums_of(2 * group)), largest_magnitude(sums_of(2 * group + 1))),
            scale);
      };
      u32 exponents = exponent_of(0) | exponent_of(1) << 16;
      exponents = __vmaxu2(exponents, __shfl_xor_sync(kAllLanes, exponents, 1));
      exponents = __vmaxu2(exponents, __shfl_xor_sync(kAllLanes, exponents, 2));
      if (lane == run) own_exponents = exponents;

      u32 words[4];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const u32 exponent = word < 2 ? exponents & 0xffff : exponents >> 16;
        words[word] = cast_four(sums_of(word), out_factor(exponent, scale));
      }
      trade(words[0], words[1], lane, 1);
      trade(words[2], words[3], lane, 1);
      trade(words[0], words[2], lane, 2);
      trade(words[1], words[3], lane, 2);
      store_chunk_if(
          exists, target + 4 * run,
          {__byte_perm(words[0], words[1], 0x5410), __byte_perm(words[2], words[3], 0x5410),
           __byte_perm(words[0], words[1], 0x7632), __byte_perm(words[2], words[3], 0x7632)});
    }
    if (exists && lane < kColumns / 64) {
      auto* pairs = reinterpret_cast<unsigned short*>(query_row(params.out_scales, row));
      pairs[first_column / 64 + lane] = __byte_perm(own_exponents, 0, 0x20);
    }
  }
};
