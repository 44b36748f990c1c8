// The step kernel's state: how its rows reach a warp, and the arithmetic on them.
#pragma once

#include "common/tma.cuh"
#include "delta_rule/channels.cuh"
#include "delta_rule/pooled_state.cuh"

constexpr int kColumns = kValueDim / kValueSplits;  // a block's rows of the state
constexpr int kWarps = kThreads / 32;
// A warp moves 512 contiguous bytes at once. Four runs of 128 cost 1% of the bandwidth.
constexpr int kLaneChannels = 4;
constexpr int kRowLanes = kHeadDim / kLaneChannels;
constexpr int kRowStep = 32 / kRowLanes;
constexpr int kWarpRows = kColumns / kWarps;
constexpr int kPieceRows = kWarpRows < 8 * kRowStep ? kWarpRows : 8 * kRowStep;
constexpr int kPieces = kColumns / kPieceRows;
constexpr int kRows = kPieceRows / kRowStep;  // of one thread in one piece
constexpr int kSumLanes = kRowLanes / kRows;  // that end up with each row's sum

using KeyShare = Floats<kLaneChannels>;

KILN_DEVICE int key_channel() { return threadIdx.x % kRowLanes * kLaneChannels; }
KILN_DEVICE KeyShare share_of(const float* vector) {
  return KeyShare::load(vector + key_channel());
}

// Some neighbouring rows, in a warp's registers.
struct Piece {
  KeyShare rows[kRows] = {};

  static KILN_DEVICE int row(int r) { return r * kRowStep + lane_index() / kRowLanes; }

  // The row whose sum `dot` gives this lane.
  static KILN_DEVICE int summed_row() { return row(threadIdx.x % kRowLanes / kSumLanes); }

  // The intrinsic is never fused with the addition that follows.
  KILN_DEVICE void decay(const KeyShare& decays) {
#pragma unroll
    for (KeyShare& values : rows) {
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) values[i] = __fmul_rn(values[i], decays[i]);
    }
  }

  // `update` is that of summed_row().
  KILN_DEVICE void add(const KeyShare& key, float update) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float own = __shfl_sync(kAllLanes, update, r * kSumLanes, kRowLanes);
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) rows[r][i] = fmaf(key[i], own, rows[r][i]);
    }
  }

  // At each level of the tree a lane gives up half of its rows. The tree does not depend on kRows.
  KILN_DEVICE float dot(const KeyShare& vector) const {
    float sums[kRows] = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) sums[r] = fmaf(vector[i], rows[r][i], sums[r]);
    }
    return fold<kRows / 2>(sums);
  }

  KILN_DEVICE void store(const PooledState& pooled) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) pooled.store<kLaneChannels>(rows[r].values, r * kRowStep, 0);
  }

 private:
  template <int kHalf>
  static KILN_DEVICE float fold(float* sums) {
    if constexpr (kHalf == 0) {
      return sum_over_lanes<kSumLanes>(sums[0]);
    } else {
      const bool is_upper = (threadIdx.x & kHalf * kSumLanes) != 0;
#pragma unroll
      for (int r = 0; r < kHalf; ++r) {
        const float low = sums[r], high = sums[r + kHalf];
        sums[r] = (is_upper ? high : low) +
                  __shfl_xor_sync(kAllLanes, is_upper ? low : high, kHalf * kSumLanes);
      }
      return fold<kHalf / 2>(sums);
    }
  }
};

// The block's rows in shared memory. They come as the pool holds them, and wait there as floats
// between two groups of tokens. Loads to registers would be limited by the small L1.
class Shelf {
 public:
  // For a whole block. commit_copies and a barrier must come before `take`.
  KILN_DEVICE void fetch(const PooledState& pooled) {
    if constexpr (kBulkCopies) {
      if (const int piece = threadIdx.x; piece < kPieces) {
        arrival(piece).init(1);
        fence_async_proxy();
        arrival(piece).arrive_expecting(kPooledBytes);
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
            "[%0], [%1], %2, [%3];" ::"r"(shared_address(pieces_[piece])),
            "l"(pooled.origin + piece * kPooledBytes), "n"(kPooledBytes),
            "r"(arrival(piece).address)
            : "memory");
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPieces / kWarps; ++i) {
        const int piece = i * kWarps + threadIdx.x / 32;
#pragma unroll
        for (int at = 0; at < kPooledBytes; at += 32 * 16) {
          const int own = at + lane_index() * 16;
          copy_chunk_async(shared_address(pieces_[piece]) + own,
                           pooled.origin + piece * kPooledBytes + own, true);
        }
      }
    }
  }

  // What `fetch` brings.
  KILN_DEVICE void take(int index, Piece& piece) {
    if constexpr (kBulkCopies) {
      arrival(index).wait(0);
    } else {
      wait_for_copies<0>();
      __syncwarp();
    }
    if constexpr (kFloatState) {
      take_back(index, piece);
    } else {
      const auto* pairs = reinterpret_cast<const Pairs<kLaneChannels>*>(pieces_[index]);
#pragma unroll
      for (int r = 0; r < kRows; ++r) piece.rows[r] = widen(pairs[32 * r + lane_index()]);
      __syncwarp();
    }
  }

  KILN_DEVICE void put(int index, const Piece& piece) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) pieces_[index][32 * r + lane_index()] = piece.rows[r];
  }

  KILN_DEVICE void take_back(int index, Piece& piece) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) piece.rows[r] = pieces_[index][32 * r + lane_index()];
  }

 private:
  static constexpr int kPooledBytes = kPieceRows * kHeadDim * PooledState::kBytes;
  static_assert(kPooledBytes % (32 * 16) == 0 && kPieces <= kMostStepPieces);

  KILN_DEVICE Barrier arrival(int piece) const { return {shared_address(arrivals_ + piece)}; }

  KeyShare pieces_[kPieces][32 * kRows];
  u64 arrivals_[kMostStepPieces];
};
