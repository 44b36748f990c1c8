// A state warp: carries 16 value channels of the state through the chunks, as MMA accumulators.
// Every product is transposed, so that one's result is the next one's A without leaving registers.
#pragma once

#include "delta_rule/chunk_stage.cuh"
#include "delta_rule/pooled_state.cuh"

// Sixteen value channels by sixteen tokens or key channels.
struct Block {
  float halves[2][4] = {};

  KILN_DEVICE Operand to_operand() const {
    return {{pack<true>(halves[0][0], halves[0][1]), pack<true>(halves[0][2], halves[0][3]),
             pack<true>(halves[1][0], halves[1][1]), pack<true>(halves[1][2], halves[1][3])}};
  }

  // `right` holds the B of each half.
  KILN_DEVICE void add(const Operand& left, const Operand& right) {
    mma<true>(halves[0], left.bits, right.bits);
    mma<true>(halves[1], left.bits, right.bits + 2);
  }
};

struct WarpState {
  static constexpr int kSteps = kHeadDim / 16;

  Block blocks[kSteps];

  // Calls action(two numbers, row, column), counting from the lane's first.
  template <typename Action>
  KILN_DEVICE void for_each_pair(Action action) {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      action(blocks[i / 4].halves[i / 2 % 2] + i % 2 * 2, i % 2 * 8, i / 2 * 8);
    }
  }

  KILN_DEVICE void take_chunk(const Stage& stage, int warp) {
    // ldmatrix reads its four matrices down and then across, or across and then down.
    const int down_row = lane_index() % 16, down_chunk = lane_index() / 16;
    const int across_row = lane_index() % 8 + lane_index() / 16 * 8;
    const int across_chunk = lane_index() / 8 % 2;
    const int values = stage[Stage::kValues] + 32 * warp;

    // Two sums halve the chain that the next chunk waits for.
    Block predicted[2], out;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int offset = key_chunk(across_row, 2 * step + across_chunk);
      Operand keys, queries;
      load_matrices(keys.bits, address_at(stage[Stage::kKeys] + offset));
      load_matrices(queries.bits, address_at(stage[Stage::kQueries] + offset));
      const Operand state = blocks[step].to_operand();
      predicted[step % 2].add(state, keys);
      out.add(state, queries);
    }
    Operand given, solver;
    load_matrices_transposed(given.bits,
                             address_at(values + across_row * kValuePitch + 16 * across_chunk));
    load_matrices_transposed(
        solver.bits,
        address_at(stage[Stage::kSolver] + down_row * StageLayout::kSolverPitch + 16 * down_chunk));
    const uint4 scores = shared_at<uint4>(stage[Stage::kQueryScores] + 16 * lane_index());
    decay(stage);

    Block errors;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 pair = unpack(given.bits[i / 2]);
      errors.halves[i / 4][i % 4] = (i % 2 == 0 ? pair.x : pair.y) -
                                    predicted[0].halves[i / 4][i % 4] -
                                    predicted[1].halves[i / 4][i % 4];
    }
    Block solved;
    solved.add(errors.to_operand(), solver);
    const Operand updates = solved.to_operand();
    out.add(updates, {{scores.x, scores.y, scores.z, scores.w}});
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Operand keys;
      load_matrices_transposed(keys.bits, address_at(stage[Stage::kCarriedKeys] +
                                                     key_chunk(down_row, 2 * step + down_chunk)));
      blocks[step].add(updates, keys);
    }

#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = out.halves[i / 2] + i % 2 * 2;
      shared_at<u32>(values + (lane_pair() + i / 2 * 8) * kValuePitch + i % 2 * 16 +
                     4 * lane_quarter()) = transpose_matrix(pack(pair[0], pair[1]));
    }
  }

 private:
  KILN_DEVICE void decay(const Stage& stage) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int first = kHeadDecay ? 0 : 64 * step + 16 * lane_quarter();
      const float4 bits = shared_at<float4>(stage[Stage::kDecays] + first);
      const float decays[2][2] = {{bits.x, bits.y}, {bits.z, bits.w}};
#pragma unroll
      for (int i = 0; i < 8; ++i) blocks[step].halves[i / 4][i % 4] *= decays[i / 4][i % 2];
    }
  }
};

// `parities` has a bit for each stage's barriers, and outlasts the item.
KILN_DEVICE void carry_state(int warp, const Params& params, const Share& share, u32& parities) {
  const PooledState pooled(params, share.request.slot, share.value_head,
                           share.first_column + 16 * warp + lane_pair(), 2 * lane_quarter());
  WarpState state;
  if (share.request.has_state) {
    state.for_each_pair(
        [&](float* pair, int row, int column) { pooled.load<2>(pair, row, column); });
  }
  Stage stage{0};
#pragma unroll 1
  for (int left = share.request.length; left > 0; left -= kChunkTokens) {
    stage.prepared().wait(parities >> stage.index & 1);
    parities ^= 1 << stage.index;
    state.take_chunk(stage, warp);
    __syncwarp();
    if (lane_index() == 0) stage.finished().arrive();
    stage.index = stage.index + 1 == kStages ? 0 : stage.index + 1;
  }
  state.for_each_pair(
      [&](float* pair, int row, int column) { pooled.store<2>(pair, row, column); });
}
