// The wgmma prefill kernel's producing warps. One claims tiles and loads their queries; the others
// follow its tiles, each on its own.
#pragma once

#include "attention/prefill_tickets.cuh"
#include "attention/prefill_wgmma_layout.cuh"
#include "common/tma.cuh"

constexpr int kBoxes = kKeyTile / kBoxKeys;
static_assert(kKeyTile % kBoxKeys == 0 && kPageSize % kBoxKeys == 0);

// Time enough to claim a ticket and fetch its queries. A tile claimed any earlier might wait here
// while another block idles.
constexpr int kClaimLeadSteps = 3;

KILN_DEVICE void load_queries(const TensorMap& map, const Tile& tile, QRing& ring) {
  // With one stage the load cannot start until the tile is due, so it had better come from L2.
  if (kQStages == 1 && lane_index() < kQueryPanels) {
    tma_prefetch(map, lane_index() * (kPanelRowBytes / kQBytes), tile.first_head, tile.first_token);
  }
  ring.wait_until_empty();
  if (lane_index() == 0) {
    ring.full().arrive_expecting(kQueryPanels * kTileTokens * kPackedHeads * kPanelRowBytes);
#pragma unroll
    for (int panel = 0; panel < kQueryPanels; ++panel) {
      tma_load(Shared::q(ring.stage).row_address(panel, 0), map, ring.full(), kEvictFirst,
               panel * (kPanelRowBytes / kQBytes), tile.first_head, tile.first_token);
    }
  }
  ring.advance();
}

// Whether a block's first tile depends on the plan.
KILN_DEVICE bool starts_from_plan(const PrefillParams& params) {
  return !kBatchInvariant && (params.batch.decode_max_q > 0 || params.may_idle);
}

KILN_DEVICE void schedule_tiles(const WgmmaPrefillParams& params) {
  Plan& plan = *params.common.plan;
  const u32 blocks = starts_from_plan(params.common) ? plan.prefill_blocks : gridDim.x;
  TileRing tiles = Shared::tile_ring();
  QRing queries = Shared::q_ring();
  TicketReader reader;
  u32 parity = 0;
  for (u32 ticket = blockIdx.x;;) {
    Tile tile = reader.read(params.common, ticket);
    if (blockIdx.x >= blocks) tile.steps = 0;
    do {
      tiles.wait_until_empty();
      if (lane_index() == 0) {
        Shared::tile(tiles.stage) = tile;
        tiles.full().arrive();
      }
      tiles.advance();
      if (tile.steps > 0 && !(kCutsKeys && tile.resumes)) load_queries(params.q, tile, queries);
      if (!starts_from_plan(params.common)) join_kernel_chain();
      if (tile.steps == 0) return;
      Shared::tile_nearly_loaded().wait(parity);
      parity ^= 1;
    } while (advance_piece(params.common.scoring, tile));
    if (lane_index() == 0) ticket = blocks + atomicAdd(&plan.tickets_claimed, 1);
    ticket = __shfl_sync(kAllLanes, ticket, 0);
  }
}

// For a box that the tile does not need it is kNoPage, for which TMA writes zeros.
KILN_DEVICE int page_of_box(const Batch& batch, const Tile& tile, int first_key, int box) {
  if (!kPaged || box >= kBoxes) return 0;
  const int key = first_key + box * kBoxKeys;
  // Tiles at fixed positions can start in pages behind the window, which may have been replaced.
  if (kBatchInvariant && key + kBoxKeys <= first_visible_key(tile.first_position)) return kNoPage;
  return page_of_key(batch, tile.source, key, tile.keys_end());
}

// Fills a stage, a box for each lane.
template <int kPanels>
KILN_DEVICE void load_keys(const TensorMap& map, const Batch& batch, const Tile& tile,
                           int first_key, const KvRing& ring, KvTile target, Barrier landed) {
  int page = page_of_box(batch, tile, first_key, lane_index());
  const bool read_once = kPacksPerKvHead == 1 && tile.q_len <= kTileTokens;
  ring.wait_until_empty();
  if (lane_index() == 0) landed.arrive_expecting(kPanels * KvTile::kPanelBytes);
  __syncwarp();
#pragma unroll 1
  for (int box = lane_index(); box < kBoxes; box += 32) {
    const u32 key = first_key + box * kBoxKeys;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      tma_load(target.row_address(panel, box * kBoxKeys), map, landed,
               read_once ? kEvictFirst : kEvictNormal, panel * (kPanelRowBytes / kKvBytes),
               kPaged ? key % kPageKeys : tile.source + key, tile.kv_head(), page);
    }
    if constexpr (kBoxes > 32) page = page_of_box(batch, tile, first_key, box + 32);
  }
  __syncwarp();
}

KILN_DEVICE void load_k(const WgmmaPrefillParams& params) {
  TileRing tiles = Shared::tile_ring();
  KvRing ring = Shared::k_ring();
  u32 notes = 0;
  for (Tile tile = next_tile(tiles); tile.steps > 0; tile = next_tile(tiles)) {
    StepWalk walk(tile);
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step) {
      if (step == max(0, tile.steps - kClaimLeadSteps) && lane_index() == 0) {
        Shared::tile_nearly_loaded().arrive();
      }
      const KeyStep keys = walk.next(params.common.scoring, tile, step);
      // This lane's arrival on the stage's barrier publishes the note.
      if (kJudgesSteps && lane_index() == 0) Shared::step_note(notes) = keys.packed();
      ++notes;
      load_keys<kKeyPanels>(params.k, params.common.batch, tile, keys.first_key, ring,
                            Shared::k(ring.stage), ring.full());
      ring.advance();
    }
  }
}

KILN_DEVICE void load_v(const WgmmaPrefillParams& params) {
  TileRing tiles = Shared::tile_ring();
  KvRing ring = Shared::v_ring();
  u32 ragged_parity = 0;
  for (Tile tile = next_tile(tiles); tile.steps > 0; tile = next_tile(tiles)) {
    StepWalk walk(tile);
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step) {
      // The box that holds the request's last key goes on into slots that may hold NaN. Masking
      // handles those in K, but 0 x NaN in V is NaN.
      const int first_key = walk.next(params.common.scoring, tile, step).first_key;
      const int rows = min(tile.kv_len - first_key, kKeyTile);
      const int stale_end = kPaged ? ceil_div<u32>(rows, kBoxKeys) * kBoxKeys : kKeyTile;
      const bool ragged = rows < stale_end;
      const KvTile v = Shared::v(ring.stage);
      load_keys<kValuePanels>(params.v, params.common.batch, tile, first_key, ring, v,
                              ragged ? Shared::ragged_v_landed() : ring.full());
      if (ragged) {
        Shared::ragged_v_landed().wait(ragged_parity);
        ragged_parity ^= 1;
#pragma unroll 1
        for (int row = rows + lane_index() / 8; row < stale_end; row += 4) {
#pragma unroll
          for (int panel = 0; panel < kValuePanels; ++panel) {
            zero_shared_chunk(v.row_address(panel, row) + lane_index() % 8 * 16);
          }
        }
        fence_async_proxy();
        __syncwarp();
        if (lane_index() == 0) ring.full().arrive();
      }
      ring.advance();
    }
  }
}
