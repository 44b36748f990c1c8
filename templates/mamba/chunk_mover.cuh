// The warps of Mamba-2's chunked scan that plan the chunks, load them, and store their outputs.
#pragma once

#include "common/chunk.cuh"
#include "mamba/chunk_layout.cuh"

constexpr int kLaneTokens = ceil_div(kChunkTokens, 32);

// Calls visit(row, chunk) for this thread's 16-byte chunks of a tile, the same ones each time.
template <int kRowElements, typename Visit>
KILN_DEVICE void for_own_chunks(Visit visit) {
  constexpr u32 kRowChunks = kRowElements / kChunkElements;
  constexpr u32 kChunks = kChunkTokens * kRowChunks;
  const u32 thread = threadIdx.x - (kThreads - kMoverThreads);
  __builtin_assume(thread < kMoverThreads);
#pragma unroll
  for (u32 first = 0; first < kChunks; first += kMoverThreads) {
    if (first + kMoverThreads > kChunks && first + thread >= kChunks) continue;
    if constexpr (kMoverThreads % kRowChunks == 0) {
      visit(first / kRowChunks + thread / kRowChunks, thread % kRowChunks);
    } else {
      visit((first + thread) / kRowChunks, (first + thread) % kRowChunks);
    }
  }
}

// Rows past the chunk's end become zeros: they belong to other requests, and may hold NaN.
KILN_DEVICE void load_chunk(const Params& params, const ChunkOrder& order, const Shared& shared) {
  const auto copy = [&](u32 target, const TokenRows& rows, int column, int row, int chunk) {
    const Columns source(rows, column + chunk * kChunkElements, order.first);
    copy_chunk_async(target, source[row], row < order.tokens);
  };
  for_own_chunks<kBlockDims>([&](int row, int chunk) {
    copy(shared.x().chunk_address(row, chunk), params.x, block_channel(), row, chunk);
    if constexpr (kGate && !kSummarize) {
      copy(shared.z().chunk_address(row, chunk), params.z, block_channel(), row, chunk);
    }
  });
  const int column = block_channel() / kGroupChannels * kStateDim;
  for_own_chunks<kStateDim>([&](int row, int chunk) {
    copy(chunk_address(shared.b(), row, chunk), params.b, column, row, chunk);
    if constexpr (!kSummarize) {
      copy(chunk_address(shared.c(), row, chunk), params.c, column, row, chunk);
    }
  });
}

// The state warps then find a request's state in L2, some ticks later.
KILN_DEVICE void prefetch_state(const Params& params, int slot) {
  constexpr int kLineValues = kFloatState ? 32 : 64;
  const auto state = pooled_state(params, slot, block_channel() * kStateDim);
  for (int line = kThreads - 1 - threadIdx.x; line < kBlockDims * kStateDim / kLineValues;
       line += kMoverThreads) {
    prefetch_to_l2(state.address(line * kLineValues));
  }
}

// A thread reads just the places that it loads next, so the stage needs no barrier in between.
KILN_DEVICE void store_chunk(const Params& params, const Shared& shared) {
  const ChunkOrder order = shared.order();
  for_own_chunks<kBlockDims>([&](int row, int chunk) {
    uint4 y = load_shared(shared.x().chunk_address(row, chunk));
    if constexpr (kGate) {
      Chunk gated = unpack_chunk(y);
      const Chunk z = unpack_chunk(load_shared(shared.z().chunk_address(row, chunk)));
#pragma unroll
      for (int i = 0; i < kChunkElements; ++i) gated.values[i] *= silu(z.values[i]);
      y = pack_chunk(gated);
    }
    const Columns out(params.out, block_channel() + chunk * kChunkElements, order.first);
    store_chunk_if(row < order.tokens, out[row], y);
  });
}

// Runs a chunk ahead of the copies, so that a chunk's dt has arrived when its decays are due.
class ChunkPlanner {
 public:
  KILN_DEVICE ChunkPlanner(const Params& params, bool publishes)
      : params_(params),
        cursor_(params, block_span()),
        publishes_(publishes),
        rate_(params.a[block_head()] * kLog2E),
        bias_(value_or_zero(params.dt_bias, block_head())) {
    advance();
  }

  KILN_DEVICE const ChunkOrder& order() const { return order_; }

  KILN_DEVICE void advance() {
    order_.first += order_.tokens;
    if (order_.first == order_.piece.end) {
      order_.piece = cursor_.next();
      order_.first = order_.piece.begin;
    }
    order_.tokens = min(order_.piece.end - order_.first, kChunkTokens);
    const Element* dt = params_.dt.data + block_head() * params_.dt_head_stride;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const bool wanted = publishes_ && own_row(i) < order_.tokens;
      dt_[i] = wanted ? dt[(order_.first + own_row(i)) * params_.dt.stride] : 0;
    }
  }

  KILN_DEVICE void publish(const Shared& shared) const {
    if (!publishes_) return;
    float steps[kLaneTokens], elapsed[kLaneTokens];
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const float most = own_row(i) < order_.tokens ? params_.dt_max : 0.0f;
      steps[i] = step_size(unpack(dt_[i]).x + bias_, params_.dt_min, most);
      elapsed[i] = warp_inclusive_sum(steps[i]);
    }
    float total = 0;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const float before = total;
      total += __shfl_sync(kAllLanes, elapsed[i], 31);
      elapsed[i] += before;
    }
    Decays& decays = shared.decays();
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const int row = own_row(i);
      if (row >= kChunkTokens) break;
      decays.sums[row] = elapsed[i] * rate_;
      decays.steps[row] = steps[i];
      decays.from_start[row] = fast_exp2(elapsed[i] * rate_);
      // The lanes add in different orders, so the total may differ from the last token's sum.
      const float remaining = row + 1 < order_.tokens ? total - elapsed[i] : 0.0f;
      decays.to_end[row] = steps[i] * fast_exp2(remaining * rate_);
    }
    if (lane_index() == 0) shared.order() = {order_.piece, order_.first, order_.tokens, total};
  }

 private:
  static KILN_DEVICE int own_row(int i) { return 32 * i + lane_index(); }

  const Params& params_;
  PieceCursor cursor_;
  bool publishes_;
  float rate_;
  float bias_;
  ChunkOrder order_{};
  u32 dt_[kLaneTokens];
};

KILN_DEVICE void move_chunks(const Params& params, bool plans) {
  ChunkPlanner planner(params, plans);
  for (u32 tick = 0;; ++tick) {
    if (!kSummarize && tick >= kStages) store_chunk(params, {tick - kStages});
    if (tick + 1 >= kStages && Shared{tick + 1 - kStages}.order().tokens == 0) return;
    const ChunkOrder& order = planner.order();
    if (order.tokens > 0) load_chunk(params, order, {tick});
    commit_copies();
    if (order.first == order.piece.begin && order.piece.has_state) {
      prefetch_state(params, order.piece.slot);
    }
    planner.publish({tick});
    planner.advance();
    wait_for_copies<kStages - 3>();
    publish_and_end_tick();
  }
}
