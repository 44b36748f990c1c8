// Turns a prefill kernel's tickets into tiles.
//
// Tickets run through the requests in order. A request's heads are taken in sections whose K and V
// stay in L2, and a section's tiles from the longest to the shortest, so that blocks end together.
#pragma once

#include "attention/prefill_steps.cuh"
#include "common/threads.cuh"

constexpr int kSectionKeys = (16 << 20) / ((kHeadDim + kValueDim) * kKvBytes);
constexpr int kKeyAlignment = kBatchInvariant ? kKeyTile : kPaged ? kBoxKeys : 1;

// Sets the steps from keys_begin on, and says whether keys remain after them.
KILN_DEVICE bool cover_keys(Tile& tile) {
  const int cut =
      tile.keys_begin + kPieceKeys - (kBatchInvariant ? u32(tile.keys_begin) % kCutKeys : 0);
  const bool is_cut = kCutsKeys && cut < tile.keys_end();
  // A tile without keys still takes a step, which writes its zeros.
  tile.steps = max(1, ceil_div((is_cut ? cut : tile.keys_end()) - tile.keys_begin, kKeyTile));
  return is_cut;
}

KILN_DEVICE void narrow_to_piece(Tile& tile, const Request& request, int piece_keys, int piece) {
  const int piece_begin = Pieces(request, piece_keys).keys_begin + piece * piece_keys;
  // Steps must not straddle a cut, and only aligned ones can skip the keys behind a window.
  tile.keys_begin = kBatchInvariant
                        ? clamp(tile.keys_begin, piece_begin, piece_begin + piece_keys - kKeyTile)
                        : piece_begin;
  const int keys_end = min(tile.keys_end(), piece_begin + piece_keys);
  tile.steps = max(1, ceil_div(keys_end - tile.keys_begin, kKeyTile));
}

KILN_DEVICE Tile make_tile(const PrefillParams& params, int index, int spread_rows, u32 ticket) {
  const Request request = load_request(params.batch, index);
  Tile tile;
  tile.first_dim = ticket % kSlices * kSliceDim;
  ticket /= kSlices;

  const u32 token_tiles = ceil_div<u32>(request.q_len, kTileTokens);
  const int piece = spread_rows == kNotSpread ? 0 : ticket / (token_tiles * kPacks);
  ticket -= piece * token_tiles * kPacks;
  const u32 keys = max(request.kv_len - first_visible_key(request.position(0)), 1);
  const u32 section_packs = clamp(kSectionKeys / keys, 1, kKvHeads) * kPacksPerKvHead;
  const u32 first_pack = ticket / (section_packs * token_tiles) * section_packs;
  const u32 packs = min(section_packs, kPacks - first_pack);
  const u32 in_section = ticket - first_pack * token_tiles;
  const int token = (token_tiles - 1 - in_section / packs) * kTileTokens;

  tile.first_head = (first_pack + in_section % packs) * kPackedHeads;
  tile.request = index;
  tile.q_len = request.q_len;
  tile.kv_len = request.kv_len;
  tile.source = request.source;
  tile.first_token = request.q_begin + token;
  tile.tokens = min(kTileTokens, request.q_len - token);
  tile.first_position = request.position(token);
  tile.keys_begin = u32(first_visible_key(tile.first_position)) / kKeyAlignment * kKeyAlignment;
  if constexpr (kMaskCode) trim_empty_keys(params.scoring, tile);
  tile.resumes = false;
  tile.continues = false;
  if (spread_rows == kNotSpread) {
    tile.partial_row = kNotSpread;
    tile.continues = cover_keys(tile);
  } else {
    tile.partial_row =
        spread_row(spread_rows, request.q_len, piece, tile.first_head) + token * kPackedHeads;
    narrow_to_piece(tile, request, piece_keys_of(*params.plan), piece);
  }
  skip_empty_steps(params.scoring, tile);
  return tile;
}

// Moves to the piece that this block must attend next, if the tile has one.
KILN_DEVICE bool advance_piece(const Scoring& scoring, Tile& tile) {
  if (!kCutsKeys || !tile.continues) return false;
  tile.keys_begin = kMaskCode ? tile.piece_end : tile.keys_begin + tile.steps * kKeyTile;
  tile.resumes = true;
  tile.continues = cover_keys(tile);
  skip_empty_steps(scoring, tile);
  return true;
}

// Walks the requests 32 at a time, one in each lane of a warp. Tickets must not decrease.
//
// Under batch_invariant it works out the spread requests' rows as the plan kernel does, so that a
// block's first tile need not wait for that kernel.
struct TicketReader {
  int first_request = -32;
  u32 lane_begin = 0;
  u32 lane_end = 0;
  int lane_spread_rows;
  u32 rows_taken = 0;

  KILN_DEVICE Tile read(const PrefillParams& params, u32 ticket) {
    while (!__any_sync(kAllLanes, ticket < lane_end)) {
      first_request += 32;
      if (first_request >= params.batch.requests) return Tile{};
      const u32 tickets = open_request(params, first_request + lane_index());
      lane_end = __shfl_sync(kAllLanes, lane_end, 31) + warp_inclusive_sum(tickets);
      lane_begin = lane_end - tickets;
    }
    const int lane = __ffs(__ballot_sync(kAllLanes, ticket < lane_end)) - 1;
    return make_tile(params, first_request + lane, __shfl_sync(kAllLanes, lane_spread_rows, lane),
                     ticket - __shfl_sync(kAllLanes, lane_begin, lane));
  }

 private:
  // Returns its number of tickets.
  KILN_DEVICE u32 open_request(const PrefillParams& params, int index) {
    const bool exists = index < params.batch.requests;
    const Request request = exists ? load_request(params.batch, index) : Request{};
    if constexpr (kBatchInvariant) {
      const u32 rows = spread_rows_wanted(params.batch, request, kCutKeys, params.may_idle);
      const u32 rows_end = rows_taken + warp_inclusive_sum(rows);
      lane_spread_rows = rows > 0 && rows_end <= kSpreadRows ? int(rows_end - rows) : kNotSpread;
      rows_taken = min(__shfl_sync(kAllLanes, rows_end, 31), kSpreadRows);
    } else {
      lane_spread_rows = exists && params.may_idle ? params.spread_rows[index] : kNotSpread;
    }
    if (request.q_len <= params.batch.decode_max_q) return 0;
    const bool spread = lane_spread_rows != kNotSpread;
    const int pieces = spread ? Pieces(request, piece_keys_of(*params.plan)).count : 1;
    return pieces * ceil_div<u32>(request.q_len, kTileTokens) * kPacks * kSlices;
  }
};
