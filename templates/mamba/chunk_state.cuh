// The warps of Mamba-2's chunked scan that hold the state, and make the outputs.
#pragma once

#include "mamba/chunk_layout.cuh"

// A warp's 16 channels of the state, as an accumulator.
struct AccumulatorLayout {
  static constexpr int kParts = kStateDim / 4;
  static constexpr int kRun = 2;

  int first;
  float head_rate;

  KILN_DEVICE int head(int) const { return block_head(); }
  static KILN_DEVICE int offset(int part) { return part % 2 * 8 * kStateDim + part / 2 * 8; }
  KILN_DEVICE float rate(int, int) const { return head_rate; }
};

// The state warps work on x and y transposed, with channels as rows. Register r of 16 tokens holds
// the same pair as accumulators 2r and 2r + 1.
KILN_DEVICE u32 transposed_address(const ChannelTile& tile, int warp, int step) {
  return tile.chunk_address(16 * step + lane_index() / 16 * 8 + lane_index() % 8,
                            2 * warp + lane_index() / 8 % 2);
}

KILN_DEVICE void store_transposed(const ChannelTile& tile, int warp, int step, const u32* pairs) {
  if constexpr (kWgmma) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     transposed_address(tile, warp, step)),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  } else {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const u32 address =
          tile.chunk_address(16 * step + r / 2 * 8 + lane_index() / 4, 2 * warp + r % 2);
      store_pair(address, transpose_matrix(pairs[r]));
    }
  }
}

KILN_DEVICE Floats<2> token_pair(const float* of_token, int pair) {
  return Floats<2>::load(of_token + pair / 2 * 8 + pair_column());
}

// One warp's work on one chunk. Each start_ function begins a product.
class ChunkAdvance {
 public:
  KILN_DEVICE ChunkAdvance(float (&state)[kStateDim / 2], const Shared& shared, int warp)
      : state_(state), shared_(shared), warp_(warp) {
#pragma unroll
    for (int step = 0; step < kTokenSteps; ++step) {
      load_matrices_transposed(x_ + 4 * step, transposed_address(shared.x(), warp, step));
    }
  }

  KILN_DEVICE void run(float decay, float skip) {
    if constexpr (kSummarize) {
      start_update(decay);
    } else if constexpr (kWgmma) {
      // The tensor cores have a product to work on while the next one's operands are made.
      start_reading_state();
      start_update(decay);
      wait_for_products<1>();
      start_adding_scores(skip);
    } else {
      // This order needs fewer registers.
      start_reading_state();
      start_adding_scores(skip);
      store_outputs();
      start_update(decay);
    }
    wait_for_products<0>();
    settle(state_);
    if constexpr (kWgmma && !kSummarize) store_outputs();
  }

 private:
  static constexpr int kPairs = kChunkTokens / 4;

  KILN_DEVICE void start_reading_state() {
    u32 rounded[kStateDim / 4];
#pragma unroll
    for (int i = 0; i < kStateDim / 4; ++i) rounded[i] = pack(state_[2 * i], state_[2 * i + 1]);
    settle(rounded);
    start_products([&] {
#pragma unroll
      for (int step = 0; step < kStateSteps; ++step) {
        multiply<kChunkTokens, false>(y_, rounded + 4 * step, shared_.c(), step, step > 0,
                                      every_square);
      }
    });
  }

  KILN_DEVICE void start_adding_scores(float skip) {
    settle(y_);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const Floats<2> kept = token_pair(shared_.decays().from_start, i);
      y_[2 * i] = fmaf(y_[2 * i], kept[0], skip * unpack(x_[i]).x);
      y_[2 * i + 1] = fmaf(y_[2 * i + 1], kept[1], skip * unpack(x_[i]).y);
    }
    settle(y_);
    start_products([&] {
#pragma unroll
      for (int step = 0; step < kTokenSteps; ++step) {
        multiply<kChunkTokens, false>(y_, x_ + 4 * step, shared_.scores(), step, true,
                                      [&](int square) { return square >= step; });
      }
    });
  }

  KILN_DEVICE void start_update(float decay) {
    u32 weighted[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const Floats<2> weights = token_pair(shared_.decays().to_end, i);
      weighted[i] = pack(unpack(x_[i]).x * weights[0], unpack(x_[i]).y * weights[1]);
    }
#pragma unroll
    for (float& value : state_) value *= decay;
    settle(weighted);
    settle(state_);
    start_products([&] {
#pragma unroll
      for (int step = 0; step < kTokenSteps; ++step) {
        multiply<kStateDim, true>(state_, weighted + 4 * step, shared_.b(), step, true,
                                  every_square);
      }
    });
  }

  KILN_DEVICE void store_outputs() {
    settle(y_);
    u32 pairs[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = pack(y_[2 * i], y_[2 * i + 1]);
#pragma unroll
    for (int step = 0; step < kTokenSteps; ++step) {
      store_transposed(shared_.x(), warp_, step, pairs + 4 * step);
    }
  }

  float (&state_)[kStateDim / 2];
  Shared shared_;
  int warp_;
  u32 x_[kPairs];
  float y_[2 * kPairs];
};

KILN_DEVICE void advance_chunks(const Params& params, int warp) {
  const int channel = block_channel() + 16 * warp + lane_index() / 4;
  const float rate = params.a[block_head()] * kLog2E;
  const float skip = value_or_zero(params.skip, block_head());
  CarriedState<AccumulatorLayout> state{{channel * kStateDim + pair_column(), rate}};

  for (int tick = 0; tick < kStages - 1; ++tick) end_tick();
  for (Shared shared{0}; shared.order().tokens > 0;) {
    const Piece piece = shared.order().piece;
    state.enter(params, block_span(), piece);
    float elapsed = 0;
    for (int left = piece.end - piece.begin; left > 0; left -= kChunkTokens) {
      const float of_chunk = shared.order().elapsed;
      elapsed += of_chunk;
      ChunkAdvance(state.values, shared, warp).run(fast_exp2(of_chunk * rate), skip);
      end_tick();
      ++shared.chunk;
    }
    state.leave(params, block_span(), piece);
    if (kSummarize && threadIdx.x == 0 && block_channel() % kHeadDim == 0) {
      params.spans.elapsed[block_span() * kHeads + block_head()] = elapsed;
    }
  }
}
