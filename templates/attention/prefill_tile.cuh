// A prefill kernel's unit of work.
//
// A tile's keys may be cut into pieces, each from a fresh state, that are folded in order. One
// block can do that as it goes, or the plan can spread a request's pieces over blocks that would
// idle, for the fold kernel. The bits are the same, and under batch_invariant the cuts are fixed.
//
// FP8 wgmma accumulates in fewer bits than FP32, which would lose a long context's small terms. Its
// keys are therefore cut too, and the folds add in FP32.
#pragma once

#include "attention/partial.cuh"

constexpr int kTileTokens = kTileRows / kPackedHeads;
constexpr int kPacksPerKvHead = kGroup / kPackedHeads;
constexpr int kPacks = kKvHeads * kPacksPerKvHead;
constexpr int kQHeads = kKvHeads * kGroup;
static_assert(kGroup % kPackedHeads == 0);

constexpr int kCutKeys = ceil_div(kLeastCutKeys, kKeyTile) * kKeyTile;

// Of the pieces that one block folds.
constexpr bool kCutsKeys = kBatchInvariant || kFp8Products;
constexpr int kPieceKeys = kBatchInvariant ? kCutKeys : 32 * kKeyTile;

// Values wider than a warp's registers are attended in slices, each with its own pass over K.
constexpr int kSlices = ceil_div(kValueDim, 256);
constexpr int kSliceDim = kValueDim / kSlices;

// kTileTokens queries of one request under kPackedHeads query heads. Heads run fastest in its rows.
struct alignas(16) Tile {
  int steps;  // of kKeyTile keys; 0 marks the end of the block's work
  int first_token;
  int tokens;
  int first_head;
  int first_position;
  int kv_len;
  int keys_begin;
  int source;
  int request;
  int q_len;
  int first_dim;
  int partial_row;  // of the tile's first row if the request is spread, else kNotSpread
  bool resumes;     // the stash holds the earlier pieces
  bool continues;   // this block attends the next piece next
  int live_end;     // a mask expression hides every key from here on
  int piece_end;    // where steps are judged: the end of the keys that they are drawn from

  KILN_DEVICE int built_in_end() const {
    return visible_keys_end(first_position + tokens - 1, kv_len);
  }
  KILN_DEVICE int keys_end() const {
    return kMaskCode ? min(built_in_end(), live_end) : built_in_end();
  }
  KILN_DEVICE int kv_head() const { return u32(first_head) / kGroup; }
  KILN_DEVICE bool has_row(int row) const { return row < tokens * kPackedHeads; }
  KILN_DEVICE int position_of(u32 row) const { return first_position + row / kPackedHeads; }
  KILN_DEVICE RowPlace place(u32 row) const {
    return {request, int(first_token + row / kPackedHeads), int(first_head + row % kPackedHeads)};
  }
};

// The pieces of a request that is spread.
struct Pieces {
  int keys_begin;
  int count;

  KILN_DEVICE Pieces(const Request& request, int piece_keys) {
    constexpr int kAlignment = kBatchInvariant ? kCutKeys : kPaged ? kBoxKeys : 1;
    keys_begin = u32(first_visible_key(request.position(0))) / kAlignment * kAlignment;
    count = max(1u, ceil_div<u32>(request.kv_len - keys_begin, piece_keys));
  }
};

// The partial rows that a request asks for, or 0 if it is not to be spread. Requests get them in
// their order, for as long as the rows last.
KILN_DEVICE u32 spread_rows_wanted(const Batch& batch, const Request& request, int piece_keys,
                                   bool sms_idle) {
  // Without a decode kernel, short queries need spreading however many there are.
  const int most_q = sms_idle ? kSpreadRows : kBatchInvariant ? kTileTokens : 0;
  const int pieces = Pieces(request, piece_keys).count;
  const u64 rows = u64(pieces) * request.q_len * kQHeads;
  const bool wanted = pieces > 1 && request.q_len > batch.decode_max_q && request.q_len <= most_q &&
                      rows <= kSpreadRows;
  return wanted ? rows : 0;
}

KILN_DEVICE int piece_keys_of(const Plan& plan) {
  return kBatchInvariant ? kCutKeys : plan.piece_keys;
}

// A spread request's partial rows run (piece, pack of heads, token, head in the pack).
KILN_DEVICE int spread_row(int first_row, int q_len, int piece, int first_head) {
  return first_row + (piece * kQHeads + first_head) * q_len;
}
