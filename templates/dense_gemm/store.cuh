// Finishes a warpgroup's sums and writes them, as 16-bit elements or as floats.
#pragma once

#include "dense_gemm/layout.cuh"
#include "dense_gemm/residual.cuh"

// One of a lane's rows of a slab. A warp's store fills whole sectors, so floats need no staging.
template <typename Value>
KILN_DEVICE void store_float_row(const Results& results, const Tile& tile, int output,
                                 Value value) {
  constexpr int kBatchTokens = 32;
  const int own_token = lane_index() % 4 * 2;
  const i64 own_row = tile.first_row + own_token;
  const float* residual =
      static_cast<const float*>(results.residual) + own_row * results.residual_stride + output;
  float* target = results.floats + own_row * results.float_stride + output;
#pragma unroll
  for (int first = 0; first < kTokenTile; first += kBatchTokens) {
    if (first >= tile.rows) break;
    const auto for_each_token = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kBatchTokens / 4; ++i) {
        const int token = first + i / 2 * 8 + i % 2;
        if (token < kTokenTile && own_token + token < tile.rows) visit(i, token);
      }
    };
    // The residual may be the output, so no load would pass a store.
    float values[kBatchTokens / 4];
    for_each_token([&](int i, int token) {
      const bool adds = kResidual && results.residual != nullptr;
      values[i] = adds ? residual[token * results.residual_stride] : -0.0f;
    });
    for_each_token([&](int i, int token) {
      const float finished = value(token / 8 * 4 + token % 2);
      target[token * results.float_stride] = kResidual ? __fadd_rn(finished, values[i]) : finished;
    });
  }
}

KILN_DEVICE void store_floats(const Store& store, const Sums& sums, const WgmmaParams& params,
                              const Tile& tile, int end_output) {
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
    for (int half = 0; half < (kGated ? 1 : 2); ++half) {
      const int output =
          store.first_output(tile) + slab * kSlabOutputs + output_in_slab(own_row_pair(), half);
      if (output < kElementOutputs || output >= end_output) continue;
      store_float_row(params.results, tile, output - kElementOutputs, [&](int first_sum) {
        const auto biased = [&](int row) {
          const float sum = sums[slab][first_sum + 2 * row];
          return kBias ? sum + store.biases[slab][row] : sum;
        };
        return activate(params.epilogue, biased(kGated ? kUpLeads : half), biased(!kUpLeads));
      });
    }
  }
}

KILN_DEVICE void store_tile(Store& store, const Sums& sums, const WgmmaParams& params,
                            const Tile& tile) {
  const Results& results = params.results;
  const int end_output = min(tile.first_output + kTileOutputs, kOutputs);
  const auto store_elements = [&](auto addend) {
    store.store(
        sums, [](int) { return float2{1.0f, 1.0f}; }, params.epilogue, tile, results.elements,
        results.element_stride, min(end_output, kElementOutputs), addend);
  };
  if (kElementOutputs > 0 && tile.first_output < kElementOutputs) {
    if constexpr (kResidual) {
      store_elements(ElementResidual{results});
    } else {
      store_elements(NoAddend{});
    }
  }
  if (kElementOutputs < kOutputs && end_output > kElementOutputs) {
    store_floats(store, sums, params, tile, end_output);
  }
}
