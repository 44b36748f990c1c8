// The warps of Mamba-2's chunked scan that weigh a chunk's tokens against each other.
#pragma once

#include "mamba/chunk_layout.cuh"

// A warp scores 16 tokens against those before them.
KILN_DEVICE void score_chunk(const Shared& shared, int warp) {
  // wgmma reads the zeros above the diagonal too.
  const auto wanted = [&](int square) { return kWgmma || square <= warp; };
  u32 c[4 * kStateSteps];
#pragma unroll
  for (int step = 0; step < kStateSteps; ++step) {
    load_matrices(c + 4 * step, square_address<true>(shared.c(), warp, step));
  }
  float dots[kChunkTokens / 2];
  settle(c);
  start_products([&] {
#pragma unroll
    for (int step = 0; step < kStateSteps; ++step) {
      multiply<kChunkTokens, false>(dots, c + 4 * step, shared.b(), step, step > 0, wanted);
    }
  });

  const Decays& decays = shared.decays();
  const int first_row = 16 * warp + lane_index() / 4;
  const float row_sums[2] = {decays.sums[first_row], decays.sums[first_row + 8]};
  float weights[kChunkTokens / 2];
#pragma unroll
  for (int i = 0; i < kChunkTokens / 2; ++i) {
    const int row = first_row + i / 2 % 2 * 8, pair = i / 4 * 8 + pair_column();
    const float sum = Floats<2>::load(decays.sums + pair)[i % 2];
    const float step = Floats<2>::load(decays.steps + pair)[i % 2];
    const float weight = fast_exp2(row_sums[i / 2 % 2] - sum) * step;
    weights[i] = pair + i % 2 <= row ? weight : 0.0f;
  }
  settle(weights);
  wait_for_products<0>();
  settle(dots);

#pragma unroll
  for (int i = 0; i < kChunkTokens / 2; i += 2) {
    if (!wanted(i / 8)) break;
    const u32 address = chunk_address(shared.scores(), first_row + i / 2 % 2 * 8, i / 4);
    store_pair(address, pack(dots[i] * weights[i], dots[i + 1] * weights[i + 1]));
  }
}

KILN_DEVICE void score_chunks(int warp) {
  for (int tick = 0; tick < kStages - 2; ++tick) end_tick();
  for (Shared shared{0}; shared.order().tokens > 0; ++shared.chunk) {
    score_chunk(shared, warp);
    publish_and_end_tick();
  }
  end_tick();
}
