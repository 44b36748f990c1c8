// Finishes an upright tile's sums and writes them. A token's outputs lie in four lanes, in pairs,
// so they need no staging.
#pragma once

#include "dense_gemm/residual.cuh"
#include "dense_gemm/upright_products.cuh"

KILN_DEVICE void add_biases(UprightSums& sums, const Epilogue& epilogue, const Tile& tile) {
#pragma unroll
  for (int i = 0; i < kWeightRows / 4; ++i) {
    const int octet = i / 2;
    const int output =
        tile.first_output + (kGated ? octet / 2 : octet) * 8 + lane_index() % 4 * 2 + i % 2;
    const float bias = bias_of(
        epilogue, 0, weight_row(min(output, kOutputs - 1), kOutputs, octet % 2 != kUpLeads));
#pragma unroll
    for (int slab = 0; slab < kTokenSlabs; ++slab) {
      sums[slab][4 * octet + i % 2] += bias;
      sums[slab][4 * octet + 2 + i % 2] += bias;
    }
  }
}

// Among four lanes, word i of lane j becomes word j of lane i.
KILN_DEVICE uint4 transpose_in_quad(u32 (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i & bit) != 0) continue;
      const u32 received = __shfl_xor_sync(kAllLanes, upper ? words[i] : words[i + bit], bit);
      words[i] = upper ? received : words[i];
      words[i + bit] = upper ? words[i + bit] : received;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// One of a lane's tokens. The residual may be the output, so no load would pass a store: both kinds
// of result fetch a batch of it first.
struct UprightRow {
  static constexpr int kOctets = kTileOutputs / 8;

  const WgmmaParams& params;
  const float* sums;  // from this token's first on
  int row;
  int first_output;
  int end_output;  // 0 if the token does not exist

  // For whole warps.
  KILN_DEVICE void store_elements() const {
    constexpr int kBatchOctets = 16;
    const ElementResidual residual{params.results};
    Element* target = params.results.elements + row * params.results.element_stride;
    const auto output = [&](int octet) { return first_output + (octet + lane_index() % 4) * 8; };
    const auto exists = [&](int octet) { return output(octet) < min(end_output, kElementOutputs); };
    uint4 addends[kBatchOctets / 4];
#pragma unroll
    for (int octet = 0; octet < kOctets; octet += 4) {
      if (kResidual && octet % kBatchOctets == 0) {
#pragma unroll
        for (int i = 0; i < kBatchOctets && octet + i < kOctets; i += 4) {
          addends[i / 4] = residual.fetch(exists(octet + i), row, output(octet + i));
        }
      }
      u32 words[4] = {};
#pragma unroll
      for (int i = 0; i < 4 && octet + i < kOctets; ++i) {
        words[i] = pack(finished(octet + i, 0), finished(octet + i, 1));
      }
      uint4 chunk = transpose_in_quad(words);
      if constexpr (kResidual)
        chunk = ElementResidual::add(chunk, addends[octet % kBatchOctets / 4]);
      store_chunk_if(exists(octet), target + output(octet), chunk);
    }
  }

  KILN_DEVICE void store_floats() const {
    constexpr int kBatchOctets = 8;
    const Results& results = params.results;
    const int own_output = first_output + lane_index() % 4 * 2;
    const int column = own_output - kElementOutputs;
    const float* residual =
        static_cast<const float*>(results.residual) + row * results.residual_stride + column;
    float* target = results.floats + row * results.float_stride + column;
    const auto exists = [&](int octet) {
      return column + octet * 8 >= 0 && own_output + octet * 8 < end_output;
    };
    float2 addends[kBatchOctets];
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (kResidual && octet % kBatchOctets == 0) {
#pragma unroll
        for (int i = 0; i < kBatchOctets && octet + i < kOctets; ++i) {
          addends[i] = results.residual != nullptr && exists(octet + i)
                           ? *reinterpret_cast<const float2*>(residual + (octet + i) * 8)
                           : float2{-0.0f, -0.0f};
        }
      }
      float2 pair = {finished(octet, 0), finished(octet, 1)};
      if constexpr (kResidual) {
        const float2 addend = addends[octet % kBatchOctets];
        pair = {__fadd_rn(pair.x, addend.x), __fadd_rn(pair.y, addend.y)};
      }
      if (exists(octet)) *reinterpret_cast<float2*>(target + octet * 8) = pair;
    }
  }

 private:
  KILN_DEVICE float finished(int octet, int in_pair) const {
    const float* own = sums + (kGated ? 8 : 4) * octet + in_pair;
    return activate(params.epilogue, own[4 * kUpLeads], own[4 * (kGated && !kUpLeads)]);
  }
};

KILN_DEVICE void store_upright(UprightSums& sums, const WgmmaParams& params, const Tile& tile,
                               int warpgroup) {
  if constexpr (kBias) add_biases(sums, params.epilogue, tile);
  const int end_output = min(tile.first_output + kTileOutputs, kOutputs);
#pragma unroll
  for (int i = 0; i < 2 * kTokenSlabs; ++i) {
    const int token = own_token(warpgroup, i / 2) + i % 2 * 8;
    const UprightRow row{params, sums[i / 2] + i % 2 * 2, tile.first_row + token, tile.first_output,
                         token < tile.rows ? end_output : 0};
    if (kElementOutputs > 0 && tile.first_output < kElementOutputs) row.store_elements();
    if (kElementOutputs < kOutputs && end_output > kElementOutputs) row.store_floats();
  }
}
