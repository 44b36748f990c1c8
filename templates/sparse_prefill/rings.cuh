// How the sweeping kernel's warp brings each step's K and V into shared memory.
#pragma once

#include "attention/request.cuh"
#include "common/tma.cuh"
#include "sparse_prefill/params.h"
#include "sparse_prefill/tile.cuh"

using namespace kiln::sparse_prefill;

using KvTile = PanelTile<kStepKeys>;
constexpr int kTileBytes = kPanels * KvTile::kPanelBytes;
constexpr int kRowBytes = kPanels * kPanelRowBytes;

constexpr int kNoKey = 0x7fffffff;

// A step's keys, one for each lane.
struct StepKeys {
  int key;  // kNoKey if the token does not see it
  int page;

  KILN_DEVICE u32 seen() const { return __ballot_sync(kAllLanes, key != kNoKey); }
};

// K and V take turns in one ring, so that two thirds of it or more are in flight.
struct TileRing {
  const Params& params;
  int source;
  int kv_head;
  u32 offset = 0;

  KILN_DEVICE void open() const {}

  KILN_DEVICE KvTile tile() const { return {shared_address(dynamic_shared) + offset}; }

  KILN_DEVICE KvTile landed() const {
    wait_for_copies<kSweepTiles - 1>();
    __syncwarp();
    return tile();
  }

  // Unseen keys become zeros: their slots may hold NaN, which no mask removes from V.
  KILN_DEVICE void refill(const HeadTensor& cache, StepKeys keys) {
    constexpr int kPassRows = 32 / kRowLanes;
    const u64 own = reinterpret_cast<u64>(key_address(cache, source, keys.page, keys.key, kv_head));
    const int first_row = lane_index() / kRowLanes;
    const u32 valid = __ballot_sync(kAllLanes, page_exists(params.batch, keys.page)) >> first_row;
    __syncwarp();
#pragma unroll
    for (int row = 0; row < kStepKeys; row += kPassRows) {
      const u64 address = __shfl_sync(kAllLanes, own, row + first_row);
      copy_row<false>(tile(), row + first_row, lane_index() % kRowLanes,
                      reinterpret_cast<const char*>(address), valid >> row & 1);
    }
    commit_copies();
    offset = offset == (kSweepTiles - 1) * kTileBytes ? 0 : offset + kTileBytes;
  }

  // The last copies write zeros, which must not land in the next block's memory.
  KILN_DEVICE void close() const { wait_for_copies<0>(); }
};

// Whole rows, whose padding keeps a matrix's eight in different banks.
struct RowTile {
  static constexpr int kPitch = kRowBytes + kSweepRowPadding;
  static constexpr int kBytes = kStepKeys * kPitch;

  u32 address;
};

template <bool kOverKeys, bool kAdds = false>
KILN_DEVICE void multiply(float* result, u32* left, RowTile right) {
  const int lane = lane_index();
  const int row = kOverKeys ? lane % 16 : lane / 16 * 8 + lane % 8;
  const u32 own =
      right.address + row * RowTile::kPitch + (kOverKeys ? lane / 16 : lane / 8 % 2) * 16;
  multiply_by_mma<kOverKeys, kAdds, kStepKeys>(result, left, [&](int dims, int keys) {
    return own + 32 * dims + 16 * keys * RowTile::kPitch;
  });
}

// The same ring, filled by one bulk copy for each row. Needs sm_90 or later.
struct BulkRing {
  const Params& params;
  int source;
  int kv_head;
  // A stage is refilled just after it is read, so its parity is that of the fill to come.
  Ring<kSweepTiles> ring{shared_address(dynamic_shared) + kSweepTiles * RowTile::kBytes};

  KILN_DEVICE void open() const {
    if (lane_index() == 0) ring.init(1, 1);
    publish_barriers();
  }

  KILN_DEVICE RowTile tile() const {
    return {shared_address(dynamic_shared) + ring.stage * RowTile::kBytes};
  }

  KILN_DEVICE RowTile landed() const {
    ring.full().wait(ring.parity ^ 1);
    __syncwarp();
    return tile();
  }

  KILN_DEVICE void refill(const HeadTensor& cache, StepKeys keys) {
    const bool has_row = lane_index() < kStepKeys;
    const bool copies = has_row && page_exists(params.batch, keys.page);
    const u32 bytes = __popc(__ballot_sync(kAllLanes, copies)) * kRowBytes;
    if (lane_index() == 0) ring.full().arrive_expecting(bytes);
    __syncwarp();
    const u32 row = tile().address + lane_index() * RowTile::kPitch;
    if (copies) {
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
          "[%3];" ::"r"(row),
          "l"(key_address(cache, source, keys.page, keys.key, kv_head)), "n"(kRowBytes),
          "r"(ring.full().address)
          : "memory");
    } else if (has_row) {
#pragma unroll 4
      for (int offset = 0; offset < kRowBytes; offset += 16) zero_shared_chunk(row + offset);
      fence_async_proxy();
    }
    __syncwarp();
    ring.advance();
  }

  // Past the list's end there are no keys, so no copy is left under way.
  KILN_DEVICE void close() const {}
};
